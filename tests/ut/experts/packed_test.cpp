// The packed order as a stored format. tests/st holds the ops to a golden of it.
#include "tiling/gemm/packed.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "tests/ut/support/call.h"

namespace tilemoe::test {
namespace {

using gemm::Packing;
using gemm::WeightFormat;

struct Form {
  const char* name;
  Packing packing;
  uint32_t hash;  // Of the panel that pack_pattern() gives for 160 columns, in version 2.
};

constexpr Form kForms[] = {
    {"mxfp4", {WeightFormat::kMxfp4, 32}, 0x247b2ab7},
    {"nvfp4", {WeightFormat::kNvfp4, 16}, 0x476f9727},
    {"int4", {WeightFormat::kInt4, 0}, 0x9f02b285},
    {"int4", {WeightFormat::kInt4, 32}, 0xdf87628a},
    {"uint4", {WeightFormat::kUint4, 0}, 0x28f16f09},
    {"uint4", {WeightFormat::kUint4, 32}, 0x024a083a},
    {"uint4", {WeightFormat::kUint4, 128}, 0x7dd499ae},
    {"int8", {WeightFormat::kInt8, 0}, 0x10103e11},
    {"fp8", {WeightFormat::kFp8, 64}, 0xc95f1c52},
    {"mxfp8", {WeightFormat::kMxfp8, 32}, 0x05b45f1e},
};

Call::Attrs attrs_of(const Form& form) {
  return {{"weight_format", form.name}, {"group_size", int64_t{form.packing.group}}};
}

// One panel, of bytes that count up in steps of 37, modulo `limit`.
Tensor pattern(int32_t dtype, int64_t columns, int limit) {
  Bytes bytes(gemm::kPanelRows * columns * (dtype == TILEMOE_FLOAT16 ? 2 : 1));
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = (i * 37 + i / 7) % limit;
  return {dtype, {1, gemm::kPanelRows, columns}, bytes};
}

Tensor pack_pattern(const Form& form, int32_t k) {
  const auto [format, group] = form.packing;
  const int32_t groups = group == 0 ? 1 : ceil_div(k, group);
  Call::Tensors tensors;
  if (form.packing.bits() == 4) {
    tensors["codes"] = pattern(TILEMOE_UINT8, k / 2, 256);
  } else if (format == WeightFormat::kInt8) {
    tensors["codes"] = pattern(TILEMOE_INT8, k, 256);
  } else {
    tensors["codes"] = pattern(TILEMOE_FLOAT8_E4M3FN, k, 127);
  }
  const int32_t byte_scale = format == WeightFormat::kNvfp4 ? TILEMOE_FLOAT8_E4M3FN : TILEMOE_UINT8;
  tensors["scales"] =
      pattern(form.packing.has_float16_scales() ? TILEMOE_FLOAT16 : byte_scale, groups, 101);
  if (format == WeightFormat::kUint4) tensors["zero_points"] = pattern(TILEMOE_UINT8, groups, 16);
  return Call("pack_weights", tensors, attrs_of(form)).run()["packed"];
}

// The definitions restate Packing::row_bytes, and invert it.
TEST(Packed, TheDefinitionsAgreeWithTheOrderOnARowsSize) {
  for (const Form& form : kForms) {
    for (const int32_t k : {32, 64, 96, 128, 160, 2880}) {
      SCOPED_TRACE(concat(form.name, " by ", form.packing.group, ", ", k, " columns"));
      const Tensor packed = pack_pattern(form, k);
      const int64_t row_bytes = packed.desc().shape[2];
      EXPECT_EQ(row_bytes, form.packing.row_bytes(k));
      const Call unpack("unpack_weights", {{"packed", packed}}, attrs_of(form));
      EXPECT_EQ(unpack["codes"].desc().shape[2], k * form.packing.bits() / 8);

      // The refusal tells which intermediate size the op has read from w2.
      const auto plan_experts = [&] {
        return Call("fused_experts_by_expert",
                    {{"x", Tensor(TILEMOE_FLOAT16, {1, 1, k})},
                     {"w1", Tensor(TILEMOE_UINT8, {1, 1, row_bytes})},
                     {"w2", Tensor(TILEMOE_UINT8, {1, k, row_bytes})},
                     {"count", Tensor(TILEMOE_INT32, {1})}},
                    attrs_of(form));
      };
      EXPECT_THAT(plan_experts, IsRefused(concat("but w2 has ", k, " columns")));
    }
  }
}

// Worked out from packed.h: the weights 0.125, -0.25, 1.5, -0.75, 0, 0.375, -1.5, 0.5, then zeros.
TEST(Packed, AnExampleInMxfp4) {
  Bytes codes{0xa1, 0xd7, 0x30, 0x4f};
  codes.resize(32 * 16);
  const Call call("pack_weights",
                  {{"codes", Tensor(TILEMOE_UINT8, {1, 32, 16}, codes)},
                   {"scales", Tensor(TILEMOE_UINT8, {1, 32, 1}, Bytes(32, 0x7d))}},
                  {{"weight_format", "mxfp4"}});
  std::vector<uint32_t> parts(32 * 42 / 4);
  parts[0] = 0x80800040;
  parts[4] = 0x814001c0;
  parts[8] = 0x00c00000;
  parts[12] = 0x010081c0;
  std::fill_n(&parts[256], 16, 0x00fe00fe);
  std::fill_n(&parts[272], 32, std::bit_cast<uint32_t>(0.25F));
  parts[304] = 0xa5021020;
  parts[305] = 32;
  EXPECT_TRUE(SameBytes(call.run()["packed"].read(), bytes_of(parts)));
}

// Weights that were packed earlier must still be read, or else be told apart by their version.
TEST(Packed, TheBytesChangeOnlyWithTheVersion) {
  ASSERT_EQ(gemm::kPackedVersion, 2) << "record the new version's hashes";
  for (const Form& form : kForms) {
    uint32_t hash = 0x811c9dc5;  // FNV-1a.
    for (const uint8_t byte : pack_pattern(form, 160).read()) hash = (hash ^ byte) * 0x01000193;
    EXPECT_EQ(hash, form.hash) << form.name << " by " << form.packing.group;
  }
}

}  // namespace
}  // namespace tilemoe::test
