// Tensors in files.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/common/named_tensor.h"
#include "stepgraph/support/checksum.h"
#include "stepgraph/support/files.h"
#include "stepgraph/trainer/formats/array.h"

namespace stepgraph::formats {

/// A view of an array of `file`, which it keeps open. It must not be written.
at::Tensor tensor_of(const Array& array, std::shared_ptr<const MappedFile> file);

/// Views of a safetensors file's tensors, or of a .npy file's one, which has the file's stem as its
/// name.
std::vector<NamedTensor> read_tensors(const std::filesystem::path& path,
                                      const Location& named_at = {});

/// Writes a safetensors file through to the disk. It brings one tensor at a time to the host, on
/// the current stream.
FileSummary write_tensors(const std::filesystem::path& path, std::vector<NamedTensor> tensors,
                          const std::string& description = "");

}  // namespace stepgraph::formats
