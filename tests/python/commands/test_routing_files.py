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
    def read(name, content, experts=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return routing.load(tmp_path / name, experts)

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
    assert load("r.csv", HEADED).notes == ()
    misnamed = {"topk_ids": np.array(IDS), "weights": np.array(WEIGHTS)}
    for content in saved(np.savez, **misnamed), safetensors.numpy.save(misnamed):
        assert load("r", content).notes == ("ignored the tensors ['weights']",)


HUGE = {"descr": "<i8", "fortran_order": False, "shape": (1 << 40, 8)}
BAD = [
    ("r.csv", "", "is empty"),
    ("r.csv", "e0,e1\n", "no row of numbers"),
    ("r.csv", "1,2\n\n3,4,5\n", "line 3: it has 3 columns, but line 1 has 2"),
    ("r.csv", "1,2,3\n3,4", "line 2: it has 2 columns, but line 1 has 3; is the file truncated?"),
    ("r.csv", "1,2,3\n3,,4\n", "line 2: column 2 is empty"),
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
