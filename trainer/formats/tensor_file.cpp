#include "stepgraph/trainer/formats/tensor_file.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"

namespace stepgraph::formats {
namespace {

// In the order of array_types.
constexpr std::array<at::ScalarType, array_types.size()> scalar_types{
    at::kBool,   at::kByte, at::kChar, at::kUInt16,   at::kShort, at::kUInt32, at::kInt,
    at::kUInt64, at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

Array describe(const NamedTensor& named) {
  const auto* found = std::ranges::find(scalar_types, named.tensor.scalar_type());
  if (found == scalar_types.end()) {
    throw Error(fmt::format("\"{}\" has a type that safetensors lacks.", named.name));
  }
  return {named.name, &array_types[found - scalar_types.begin()], named.tensor.sizes().vec()};
}

}  // namespace

at::Tensor tensor_of(const Array& array, std::shared_ptr<const MappedFile> file) {
  std::vector<int64_t> shape = array.shape;
  if (array.by_columns) std::ranges::reverse(shape);
  at::Tensor tensor = at::from_blob(
      const_cast<char*>(array.bytes.data()), shape, [file = std::move(file)](void*) {},
      at::dtype(scalar_types[array.type - array_types.data()]));
  if (!array.by_columns) return tensor;
  std::vector<int64_t> strides = tensor.strides().vec();
  std::ranges::reverse(strides);
  return tensor.as_strided(array.shape, strides);
}

std::vector<NamedTensor> read_tensors(const std::filesystem::path& path, const Location& named_at) {
  const auto file = std::make_shared<const MappedFile>(path, named_at);
  if (is_npy(file->bytes()) || lower_case(path.extension().string()) == ".npy") {
    return {{path.stem(), tensor_of(parse_npy(file->bytes(), path), file)}};
  }
  return mapped(parse_safetensors(file->bytes(), path), [&](const Array& array) {
    return NamedTensor{array.name, tensor_of(array, file)};
  });
}

FileSummary write_tensors(const std::filesystem::path& path, std::vector<NamedTensor> tensors,
                          const std::string& description) {
  // The widest come first, which keeps each aligned.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const NamedTensor& named) { return named.tensor.element_size(); });
  const std::vector<Array> arrays = mapped(tensors, describe);

  const OutputFile file(path);
  FileSummary summary;
  const auto write = [&](std::string_view bytes) {
    file.write(bytes);
    summary = {summary.bytes + std::ssize(bytes), crc32c(bytes, summary.crc32c)};
  };
  write(safetensors_header(arrays, description));
  for (const NamedTensor& named : tensors) {
    const at::Tensor host = named.tensor.cpu().contiguous();
    write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
  }
  file.sync();
  return summary;
}

}  // namespace stepgraph::formats
