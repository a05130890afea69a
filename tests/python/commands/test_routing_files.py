"""The formats that --routing reads, tidy and untidy."""

import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from tilemoe import InvalidArgumentError, routing

IDS = [[3, 1], [0, -1], [2, 5]]
WEIGHTS = [[0.75, 0.25], [1.0, 0.0], [0.5, 0.125]]
PLAIN = "3,1\n0,-1\n2,5\n"
WEIGHTED = "3,1,0.75,0.25\n0,-1,1.0,0\n2,5,0.5,0.125\n"
HEADED = "expert_0,expert_1,weight_0,weight_1\n" + WEIGHTED
RECORDS = "".join(
    json.dumps({"topk_ids": ids, "topk_weights": weights}) + "\n"
    for ids, weights in zip(IDS, WEIGHTS, strict=True)
)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def archive(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as opened:
        opened.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def read(name, content, experts=None, layer=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return routing.load(tmp_path / name, experts, layer)

    return read


def cases(rows):
    return [pytest.param(*row, id=f"{i}-{row[0]}") for i, row in enumerate(rows)]


IDS_ALONE = [
    ("r.npy", saved(np.save, np.array(IDS))),
    ("r.npy", saved(np.save, np.asfortranarray(IDS, ">f4"))),
    ("r.npz", saved(np.savez, IDS)),
    ("r.csv", PLAIN),
    ("r.csv", PLAIN.strip()),
    ("r.csv", "\ufeff" + PLAIN.replace("\n", "\r\n\r\n")),
    ("r.csv", PLAIN.replace("\n", "\r")),
    ("r.csv", PLAIN.encode("utf-16")),
    ("r.csv", PLAIN.encode("utf-8-sig") + "# légal\n".encode("cp1252")),
    ("r.csv", "Couche 13, légal\n\na;b\n".encode("cp1252") + PLAIN.replace(",", ";").encode()),
    ("r.csv", "Routing of layer 13,\n,\ne0,e1\n" + PLAIN + ",\n"),
    ("r.csv", "3.0,1.0\n0.0,-1.0\n2.0,5.0\n"),
    ("r.csv", '"3", "1"\n"0", "-1"\n"2", "5"\n'),
    ("r.csv", ",0,1\n0,3,1\n1,0,-1\n2,2,5\n"),
    ("r.csv", ",,3,1\n,,0,-1\n,,2,5\n"),
    ("r.csv", 'token,text,e1,e0\n7,the,1,3\n8,"a,b",-1,0\n9,,5,2\n'),
    ("r.csv", "e0,e1\n3,1\ne0,e1\n0,-1\n# a comment\n2,5\n"),
    ("r.csv", "token,e0,e1\n# a comment\n0,3,1\n1,0,-1\n2,2,5\n"),
    ("r.tsv", PLAIN.replace(",", "\t")),
    ("r.txt", saved(np.savetxt, IDS, header="e0 e1")),
    ("r.jsonl", '{"topk_ids": [[3, 1], [0.0, -1]]}\n{"topk_ids": []}\n{"topk_ids": [2, 5]}'),
]


@pytest.mark.parametrize(("name", "content"), cases(IDS_ALONE))
def test_ids_alone(load, name, content):
    routes = load(name, content)
    assert (routes.topk_ids.tolist(), routes.num_experts) == (IDS, 6)
    assert routes.topk_weights.tolist() == [[0.5, 0.5]] * 3


WITH_WEIGHTS = [
    ("r.npz", saved(np.savez_compressed, topk_ids=IDS, topk_weights=WEIGHTS, token_ids=[1])),
    ("r", safetensors.numpy.save({"topk_ids": np.array(IDS), "topk_weights": np.array(WEIGHTS)})),
    ("r.csv", HEADED),
    ("r.csv", WEIGHTED),
    ("r.csv", "sep=;\n" + HEADED.replace(",", ";").replace(".", ",")),
    ("r.csv", "Expert 1,Prob 1,Expert 2,Prob 2\n3,.75,1,.25\n0,1,-1,0\n2,.5,5,.125\n"),
    ("r.csv", "topk_ids,topk_weights\n" + "".join(map('"{}","{}"\n'.format, IDS, WEIGHTS))),
    ("r.jsonl", RECORDS),
    ("r.log", "\ufeffRouting\r\n\r\n" + RECORDS.replace("\n", "\r\n")),
]


@pytest.mark.parametrize(("name", "content"), cases(WITH_WEIGHTS))
def test_ids_and_weights(load, name, content):
    routes = load(name, content)
    assert (routes.topk_ids.tolist(), routes.topk_weights.tolist()) == (IDS, WEIGHTS)


def test_a_declared_number_of_experts_yields_to_the_option(load):
    content = saved(np.savez, topk_ids=IDS, num_experts=16)
    assert [load("r.npz", content, experts).num_experts for experts in (None, 9)] == [16, 9]


def test_other_records_are_skipped_and_counted(run, tmp_path):
    path = tmp_path / "r.jsonl"
    path.write_text('{"type": "meta", "top_k": 2, "token_ids": [1]}\n' + RECORDS + "[]\n")
    command = ["run", "--routing", path, "--ranks", 2, "--hidden", 8, "--device", "cpu"]
    report = run(*command, "--json")
    assert (report["tokens"], report["skipped_records"]) == (3, 2)
    assert report["rows_per_expert"] == [1, 1, 1, 1, 0, 1]
    assert "skipped 2 records without topk_ids" in run(*command)


def test_what_is_assumed_is_said(load):
    assert load("r.csv", WEIGHTED).notes == ("took the last 2 columns for weights",)
    assert load("r.csv", "token,e0\n5,1\n").notes == ("ignored the columns token",)
    assert "first row for ids" in load("r.csv", "0,1,2,3\n5,4,3,2\n").notes[0]
    assert load("r.csv", "a,b\n5,1\n").notes == ("took the columns a, b for ids",)
    assert load("r.csv", HEADED).notes == ()
    misnamed = {"topk_ids": np.array(IDS), "weights": np.array(WEIGHTS)}
    for content in saved(np.savez, **misnamed), safetensors.numpy.save(misnamed):
        assert load("r", content).notes == ("ignored the tensors ['weights']",)


BESIDE_LOOKALIKES = [
    "e0,e1,expert_rank\n3,1,0\n0,-1,1\n2,5,1\n",
    "expert_0,expert_1,expert_count\n3,1,2\n0,-1,1\n2,5,2\n",
    "n_experts,topk_ids,expert_load\n" + "".join(f'6,"{ids}",4\n' for ids in IDS),
    "topk_ids,topk_values\n" + "".join(f'"{ids}","[1, 0]"\n' for ids in IDS),
    "token_ids,rank,a,b\n7,0,3,1\n7,0,0,-1\n9,1,2,5\n",
    "e0,e1,count\n3,1,1\n0,-1,1\n2,5,1\n",
    "topk_ids,topk_shares\n" + "".join(f'"{ids}","[0.5, 0.5]"\n' for ids in IDS),
    "token_selected_experts\n" + "".join(f'"{ids}"\n' for ids in IDS),
    "expert,second_expert\n" + PLAIN,
    "layer,e0,e1\n" + "".join(f"model.layers.4.mlp.gate,{row}\n" for row in PLAIN.split()),
    "layer,e0,expert_1\n4,3,1\n,0,-1\n,2,5\n",
]


@pytest.mark.parametrize("content", BESIDE_LOOKALIKES)
def test_a_column_that_resembles_ids_is_left_out(load, content):
    assert load("r.csv", content).topk_ids.tolist() == IDS


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("token_id,expert\n7,1\n7,1\n7,2\n7,1\n", [[1], [1], [2], [1]]),
        ("seq,pos,expert\n0,0,1\n0,1,2\n1,0,3\n1,1,0\n", [[1], [2], [3], [0]]),
        ("token,expert,num_tokens\n0,0,4\n1,1,4\n2,2,4\n3,3,4\n", [[0], [1], [2], [3]]),
        ("0,1\n1,2\n2,3\n3,0\n", [[0, 1], [1, 2], [2, 3], [3, 0]]),
        ("0,1,2\n2,1,0\n1,0,2\n0,2,1\n", [[0, 1, 2], [2, 1, 0], [1, 0, 2], [0, 2, 1]]),
        ("0,0,0\n" * 4, [[0, 0, 0]] * 4),
        ("".join(f"{t},{t + 1}\n" for t in range(8)), [[t, t + 1] for t in range(8)]),
        ("".join(f"{t},{t ^ 1}\n" for t in range(8)), [[t, t ^ 1] for t in range(8)]),
        ("".join(f"{t},{(t + 1) % 9}\n" for t in range(9)), [[t, (t + 1) % 9] for t in range(9)]),
        ("token,choice\n0,5\n1,2\n", [[5], [2]]),
        ("count,expert\n1,5\n2,5\n3,0\n4,2\n", [[5], [5], [0], [2]]),
        ("prompt_tokens,expert\n9,5\n9,5\n9,0\n", [[5], [5], [0]]),
        ("text,expert\na,0\nb,1\nc,2\nd,3\n", [[0], [1], [2], [3]]),
        ("num_tokens,0,1\n2,5,1\n2,3,4\n", [[5, 1], [3, 4]]),
    ],
)
def test_regular_routing_is_not_taken_for_something_else(load, content, ids):
    assert load("r.csv", content).topk_ids.tolist() == ids


CAPTURE = np.stack([np.zeros((3, 2), int), [[4, 2], [1, 0], [3, 4]], IDS], 1)
CAPTURED_WEIGHTS = np.stack([np.ones((3, 2)), np.ones((3, 2)), WEIGHTS], 1)
BY_LAYER = [
    (t, n, CAPTURE[t, n].tolist(), CAPTURED_WEIGHTS[t, n].tolist()) for t, n in np.ndindex(3, 3)
]
LAYERED = [
    ("r.npz", saved(np.savez, topk_ids=CAPTURE, topk_weights=CAPTURED_WEIGHTS)),
    ("r", safetensors.numpy.save({"topk_ids": CAPTURE, "topk_weights": CAPTURED_WEIGHTS})),
    (
        "r.csv",
        "token,layer,topk_ids,topk_weights\n"
        + "".join('{},{},"{}","{}"\n'.format(*row) for row in BY_LAYER),
    ),
    (
        "r.csv",
        "l0_e0,l0_e1,l1_e0,l1_e1,l2_e0,l2_e1,l2_weight0,l2_weight1\n"
        + saved(np.savetxt, np.hstack([CAPTURE.reshape(3, 6), WEIGHTS]), delimiter=",").decode(),
    ),
    (
        "r.jsonl",
        "\n".join(
            json.dumps({"layer": f"model.layers.{n}.mlp", "topk_ids": ids, "topk_weights": weights})
            for _, n, ids, weights in BY_LAYER
        ),
    ),
]


@pytest.mark.parametrize(("name", "content"), cases(LAYERED))
def test_one_layer_of_several_is_chosen(load, name, content):
    routes = load(name, content, layer=2)
    assert (routes.topk_ids.tolist(), routes.topk_weights.tolist()) == (IDS, WEIGHTS)
    assert routes.layer == 2
    with pytest.raises(InvalidArgumentError, match="layers 0 to 2; there is no layer -1"):
        load(name, content, layer=-1)


@pytest.mark.parametrize(("name", "content"), cases(LAYERED))
def test_with_no_layer_chosen_rows_are_joined_and_columns_refused(load, name, content):
    if isinstance(content, str) and "layer" in content:
        routes = load(name, content)
        assert routes.topk_ids.tolist() == CAPTURE.reshape(9, 2).tolist()
        assert routes.notes[-1] == "took the rows of layers 0 to 2 as one; choose one with --layer"
    else:
        with pytest.raises(InvalidArgumentError, match="layers 0 to 2; choose one with --layer"):
            load(name, content)


def test_a_row_may_hold_a_tokens_hidden_values(load):
    names = ",".join(f"hidden_{column}" for column in range(16384))
    rows = "".join(
        f"{first},{second}" + ",-1.234567890123456e-02" * 16384 + "\n" for first, second in IDS
    )
    assert load("r.csv", f"e0,e1,{names}\n{rows}").topk_ids.tolist() == IDS


def test_an_unnamed_index_is_refused_though_it_equals_no_id(load):
    ids = [20, 63, 31, 17, 55, 40, 22, 38, 61, 19]
    with pytest.raises(InvalidArgumentError, match="column 1 counts from 0 to 9, like an index"):
        load("r.csv", "".join(f"{row},{expert}\n" for row, expert in enumerate(ids)))


def test_the_commands_replay_a_layer_of_a_capture(run, tmp_path):
    np.save(path := tmp_path / "routed.npy", CAPTURE[:, :2].astype(np.uint8))
    command = ["run", "--routing", path, "--ranks", 2, "--hidden", 8, "--device", "cpu"]
    assert run(*command, "--layer", 1, "--json")["rows_per_expert"] == [1, 1, 1, 1, 2]
    assert "layer 0 has only zeros" in run(*command, "--layer", 0, code=2)
    bench = ["bench", "exchange", "--routing", path, "--filter", "^dispatch-recorded$"]
    assert "choose one with --layer" in run(*bench, code=2)
    [row] = run(*bench, "--layer", 1, "--device", "cpu", "--no-peers", "--json")
    assert row["case"] == "dispatch-recorded"

    np.save(path, IDS)
    assert "a file that holds layer 1" in run(*command, "--layer", 1, code=2)
    assert "file that holds layer 1" in run(*bench, "--layer", 1, code=2)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("r.csv", "1," * 600_000 + "1\n", "line 1: it has 1200001 characters, over the limit"),
        ("r.csv", "1,2\n" + "1 " * 600_000 + "\n", "line 2: it has 1200000 characters"),
        ("r.csv", ("1;" * 9_999 + "1\n") * 100, "line 1: it has 10000 ids, over the limit of 32"),
        ("r.csv", ",".join(f"e{i}" for i in range(9000)) + "\n", "line 1: it has 9000 ids"),
        ("r.csv", ("1," * 39 + "1\n") * 100, "line 100: it has 40 ids"),
        ("r.csv", 'topk_ids\n"' + str([1] * 99) + '"\n', "line 2: it has 99 ids"),
        ("r.csv", "1,8192\n", "line 1: token 0 has expert 8192, outside -1 to 8191"),
        ("r.jsonl", json.dumps({"topk_ids": [1] * 33}) + "\n", "line 1: it has 33 ids"),
        ("r.jsonl", '{"topk_ids": [9000]}\n', "line 1: token 0 has expert 9000"),
    ],
    ids=range(9),
)
def test_a_row_past_a_limit_is_refused_before_the_rest_is_read(load, name, start, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load(name, start + "1,2,3\n{ragged and not JSON\n" * (name == "r.jsonl") + "1,2,3\n")


HUGE = {"descr": "<i8", "fortran_order": False, "shape": (1 << 40, 8)}
BAD = [
    ("r.csv", "", "is empty"),
    ("r.csv", "e0,e1\n", "no row of numbers"),
    ("r.csv", "1,2\n\n3,4,5\n", "line 3: it has 3 columns, but line 1 has 2"),
    ("r.csv", "1,2,3\n3,4", "line 2: it has 2 columns, but line 1 has 3; is the file truncated?"),
    ("r.csv", "1,2,3\n3,,4\n", "line 2: column 2 is empty"),
    ("r.csv", ",1\n0,7\n6,5\n2,4\n", "column 1 of the first row is empty"),
    ("r.csv", "1,2\n3,(1)\n", "line 2: column 2 is '(1)', not a number"),
    ("r.csv", "1,2\n#DIV/0!,4\n", "line 2: column 1 is '#DIV/0!', not a number"),
    ("r.tsv", "e0\te1\n\t1\n3\t4\n", "line 2: column 1 is empty"),
    ("r.tsv", "e0\te1\nabout 3\t1\n3\t4\n", "line 2: column 1 is 'about 3'"),
    ("r.csv", "1,x\n3,4\n", "line 1: column 2 is 'x', not a number"),
    ("r.csv", "e0,e1,e2\n3,4\n1,2,3\n", "line 2: it has 2 columns, but line 1 has 3"),
    ("r.csv", "e0,e1\n1,2\n3,8\n", "line 3: token 1 has expert 8, outside -1 to 7"),
    ("r.csv", "1,2\n3,4.5\n1,2\n", "line 2: token 1 has expert 4.5, which is not an integer"),
    ("r.csv", "expert_0,expret_1\n1,2\n", "line 1: unknown column 'expret_1'"),
    ("r.csv", "e0,e1,w0\n1,2,0.5\n", "line 2: it has 1 weights for 2 ids"),
    ("r.csv", "e0,w0\n1,1e99\n", "line 2: token 0 has weight 1e+99"),
    ("r.csv", "layer_id,expert_id,count\n0,0,1\n0,1,29\n", "line 3: 'count' is 29, so this is a"),
    ("r.csv", "expert,num_tokens\n3,4\n1,2\n", "line 2: 'num_tokens' is 4"),
    ("r.csv", "expert_id,expert_load\n3,4\n1,2\n", "line 2: 'expert_load' is 4"),
    ("r.csv", "e0,e1,frequency\n3,4,1\n1,2,6\n", "line 3: 'frequency' is 6"),
    (
        "r.csv",
        "Experte;Anzahl\n0;1\n1;5\n2;7\n3;1\n",
        "lists each expert in turn, with its 'Anzahl'",
    ),
    ("r.csv", "token,expert,weight\n0,3,.5\n0,1,.5\n1,2,.5\n1,3,.5\n", "line 3: token 0 has a row"),
    ("r.csv", "token_id,expert\n0,3\n1,1\n0,2\n1,3\n", "line 4: token 0 has a row for each of its"),
    ("r.csv", ",topk_ids\n0,3\n0,1\n1,2\n1,3\n", "line 3: token 0 has a row for each of its"),
    ("r.csv", "expert,share\n3,.4\n1,.3\n7,.2\n2,.1\n", "each expert in turn, with its 'share'"),
    ("r.csv", "0,3\n0,1\n1,2\n1,0\n2,5\n2,1\n3,4\n3,6\n4,0\n4,7\n", "column 1 counts from 0 to 4"),
    ("r.csv", "slot,expert\n0,3\n1,1\n", "it has a row for each 'slot' of a token"),
    ("r.csv", ",0,1,2\nexpert_0,3,0,2\nexpert_1,1,4,5\n", "it is transposed"),
    ("r.csv", "layer,expert_0,expert_1\n0,3,1\n1,2,2\n", "has a row for each layer"),
    ("r.csv", "e0,e1,e2,e3\n1,0,0,1\n0,1,1,0\n", "every row adds up to 2, so it holds a count"),
    ("r.npy", saved(np.save, [[4, 1, 1], [2, 2, 2], [0, 5, 1], [3, 0, 3]]), "adds up to 6"),
    ("r.csv", "0,3,1\n1,0,1\n2,2,5\n3,4,6\n", "column 1 counts from 0 to 3, like an index"),
    ("r.csv", "token_id\n3\n1\n", "no column of ['token_id'] holds ids"),
    ("r.csv", "token,expert_rank\n0,1\n", "no column of ['token', 'expert_rank'] holds ids"),
    ("r.csv", "expert_id,local_expert_id\n5,1\n", "'expert_id' and 'local_expert_id' could both"),
    ("r.csv", "e0,e1,shared_expert\n5,1,7\n", "'e0' and 'shared_expert' could both hold ids"),
    ("r.csv", "e0,e1,old_expert_0,old_expert_1\n5,1,7,2\n", "'e0' and 'old_expert_0' could both"),
    ("r.csv", "c0,c1,latency_ms\n5,1,7\n", "'c0' and 'latency_ms' could both hold ids"),
    ("r.csv", b"\0\1\2\3", "is not text"),
    ("r.jsonl", RECORDS[:-9], "line 3: the record ends early; is the file truncated?"),
    ("r.jsonl", RECORDS + "{topk_ids: [1]}\n", "line 4: not JSON"),
    ("r.jsonl", RECORDS + '{"topk_id": [1, 2]}', "line 4: unknown key 'topk_id'; did you mean"),
    ("r.jsonl", '{"topk_ids": [1], "topk_wieghts": [1]}', "line 1: unknown key 'topk_wieghts'"),
    ("r.jsonl", RECORDS + '{"topk_ids": [1, 2]}', "line 4: it lacks topk_weights"),
    ("r.jsonl", '{"topk_ids": [1, 2]}\n{"topk_ids": [1]}', "line 2: it has 1 ids, but line 1"),
    ("r.jsonl", '{"topk_ids": [1, true]}', "line 1: topk_ids is [1, True], not a list of numbers"),
    ("r.jsonl", '{"topk_ids": [1], "topk_ids": [2]}', "line 1: topk_ids is given twice"),
    ("r.jsonl", '{"topk_ids": [NaN]}', "line 1: token 0 has expert nan"),
    ("r.jsonl", '{"experts": [1]}', "no record has a token in topk_ids; the keys are ['experts']"),
    ("r.jsonl", '{"topk_ids": ' + "[" * 100_000, "line 1: lists and mappings are nested over"),
    ("r.npy", saved(np.save, IDS)[:-5], "is truncated: topk_ids is int64 [3, 2], but has 43 of 48"),
    ("r.npy", saved(np.save, IDS) * 2, "has more data after topk_ids, int64 [3, 2]"),
    ("r.npy", saved(np.save, IDS)[:20], "no valid NumPy header"),
    ("r.npy", saved(np.save, np.array([None])), "not an array of numbers"),
    ("r.npy", saved(np.save, np.full((1, 1), 2**64 - 1)), "token 0 has expert 1.8"),
    ("r.npz", saved(np.savez, topk_ids=IDS)[:-30], "truncated or damaged"),
    ("r.npz", saved(np.savez, topk_idx=IDS), "unknown key 'topk_idx'"),
    ("r.npz", saved(np.savez, topk_ids=IDS, num_experts=0.5), "num_experts is 0.5"),
    ("r.npz", archive("topk_ids.npy", saved(np.lib.format.write_array_header_1_0, HUGE)), "limit"),
]


@pytest.mark.parametrize(("name", "content", "message"), cases(BAD))
def test_a_bad_file_gets_the_line_and_the_cause(load, name, content, message):
    with pytest.raises(InvalidArgumentError) as caught:
        load(name, content, None if "num_experts" in message else 8)
    assert name in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(("name", "mib"), [("r.csv", 64), ("r.npy", 256)])
def test_a_file_past_the_limit_is_refused(tmp_path, name, mib):
    with (tmp_path / name).open("wb") as file:
        file.truncate((mib << 20) + 1)
    with pytest.raises(InvalidArgumentError, match=f"over the limit of {mib} MiB"):
        routing.load(tmp_path / name)


def test_unquoted_lists_between_tabs(load):
    routes = load("r.tsv", "token\ttopk_ids\n0\t[3, 1, 4, 0, 5, 9]\n1\t[2, 6, 5, 3, 8, 7]\n")
    assert routes.topk_ids.tolist() == [[3, 1, 4, 0, 5, 9], [2, 6, 5, 3, 8, 7]]


def test_unicode_is_never_taken_for_a_code_page(load):
    for name in "ÀÉÎÕÜ", "±§¶", "路由", "a\x01\x02é", "coding: cp1252 é":
        for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-32":
            routes = load("r.csv", f"{name},e0\nx,\u22121\n".encode(encoding))
            assert routes.topk_ids.tolist() == [[-1]]
            assert routes.notes == (f"ignored the columns {name}",)


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "gbk", "shift_jis"])
def test_a_code_page_spoils_nothing_but_words(load, encoding):
    title = "“Größe” Маршрут 路由 ルート\n\n".encode(encoding, "ignore")
    assert load("r.csv", title + b"e0,e1\n" + PLAIN.encode()).topk_ids.tolist() == IDS


def test_no_cut_or_changed_byte_gives_a_traceback(load):
    rng, refused = np.random.default_rng(0), 0
    for name, content in IDS_ALONE + WITH_WEIGHTS:
        data = content.encode() if isinstance(content, str) else content
        for at in rng.integers(len(data), size=20):
            for damaged in (data[:at], data[:at] + rng.bytes(1) + data[at + 1 :]):
                try:
                    load(name, damaged)
                except InvalidArgumentError:
                    refused += 1
    assert refused > 300
