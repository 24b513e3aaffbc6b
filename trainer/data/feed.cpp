#include "stepgraph/trainer/data/feed.h"

#include <algorithm>
#include <utility>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr int64_t max_chunk_batches = 64;
constexpr int64_t max_chunk_bytes = int64_t{16} << 20;

int64_t row_bytes(const BatchLayout& layout) {
  const auto bytes = [](const Field& field) {
    return c10::multiply_integers(field.shape) * (field.classes ? 8 : 4);
  };
  int64_t total = layout.target ? bytes(*layout.target) : 0;
  for (const Field& field : layout.inputs) total += bytes(field);
  return std::max<int64_t>(total, 1);
}

RowOrder make_order(const Dataset& dataset, const FeedOptions& options) {
  if (options.batch < 1 || options.accumulate < 1 || options.rank < 0 ||
      options.rank >= options.ranks) {
    throw InputError(
        fmt::format("cannot feed batches of {} rows to rank {} of {}. A batch needs a "
                    "row, and ranks count from 0.",
                    options.batch, options.rank, options.ranks));
  }
  if (dataset.rows(options.split) == 0) {
    throw InputError("no rows are held out for validation. Set data.validation.");
  }
  return {dataset.starts(options.split), options.batch * options.ranks,
          options.shuffle && options.split == Split::train, options.seed};
}

bool stays_on_device(int64_t bytes, const FeedOptions& options) {
  if (options.keep_on != DataSpec::Place::automatic)
    return options.keep_on == DataSpec::Place::device;
  return bytes <= (options.device.is_cuda() ? spare_bytes(options.device) / 4 : int64_t{1} << 30);
}

cudaStream_t stream_of(at::Device device) {
  return device.is_cuda() ? c10::cuda::getCurrentCUDAStream(device.index()).stream() : nullptr;
}

}  // namespace

Feed::Feed(std::shared_ptr<Dataset> dataset, const FeedOptions& options)
    : dataset_(std::move(dataset)),
      options_(options),
      order_(make_order(*dataset_, options)),
      rows_(dataset_->rows(options.split)),
      host_(*dataset_, options.split) {
  if (order_.repeats()) {
    chunk_.add(order_.next(), options);
    only_batch_ = gather(chunk_)[0];
    return;
  }
  streams_ = !stays_on_device(host_.bytes(), options);
  // On the CPU, joining scattered rows would copy a file that is only mapped.
  if (!streams_ && (options.device.is_cuda() || dataset_->selection(options.split).takes_all())) {
    stored_ = dataset_->stored(options.split, options.device);
  }
  const int64_t most =
      options.split == Split::train ? max_chunk_batches : order_.batches_per_pass();
  const int64_t each = std::max(row_bytes(dataset_->layout()), host_.bytes_each_row());
  chunk_batches_ = std::clamp<int64_t>(max_chunk_bytes / each / options.batch, 1,
                                       std::min(most, max_chunk_batches));
  start();
}

// A kernel's first launch loads it, which may wait for the GPU: get that over with here.
void Feed::start() {
  if (streams_) {
    streamer_.emplace(host_, chunk_batches_ * options_.batch, options_.device,
                      [this] { return draw(); });
  }
  take_chunk();
}

Chunk Feed::draw() {
  Chunk drawn;
  drawn.starts.reserve(chunk_batches_ * options_.batch);
  for (int64_t i = 0; i < chunk_batches_; ++i) drawn.add(order_.next(), options_);
  return drawn;
}

std::vector<Batch> Feed::gather(const Chunk& wanted) const {
  const int64_t count = std::ssize(wanted.starts);
  if (stored_.empty()) {
    std::vector<at::Tensor> taken = host_.make_room(count, {});
    host_.copy(wanted.starts, taken);
    for (at::Tensor& column : taken) column = column.to(options_.device);
    return wanted.batches_of(dataset_->convert(std::move(taken)));
  }
  // Torch keeps a pinned block from reuse until the copy that reads it has run.
  const at::Tensor starts =
      at::empty({count}, at::dtype(at::kLong).pinned_memory(stored_[0].is_cuda()));
  std::ranges::copy(wanted.starts, starts.data_ptr<int64_t>());
  return wanted.batches_of(
      dataset_->gather(stored_, starts.to(stored_[0].device(), at::kLong, /*non_blocking=*/true)));
}

void Feed::take_chunk() {
  if (streamer_) {
    auto [next, taken] = streamer_->next();
    chunk_ = std::move(next);
    batches_ = chunk_.batches_of(dataset_->convert(std::move(taken)));
  } else {
    chunk_ = draw();
    batches_ = gather(chunk_);
  }
  handed_out_ = 0;
  gathered_on_ = stream_of(options_.device);
}

Batch Feed::next() {
  if (!only_batch_) {
    if (handed_out_ == batches_.size()) take_chunk();
    // What one stream gathered is neither ready for another nor kept from reuse while that reads
    // it.
    cudaStream_t stream = stream_of(options_.device);
    if (std::exchange(gathered_on_, stream) != stream) batches_ = gather(chunk_);
  }
  Batch batch = only_batch_ ? *only_batch_ : std::move(batches_[handed_out_++]);
  position_.row += batch.total_rows;
  if (position_.row >= rows_) position_ = {position_.pass + 1, 0};
  return batch;
}

int64_t Feed::full_step() const {
  return options_.accumulate * (order_.repeats() ? rows_ : options_.batch * options_.ranks);
}

std::vector<Batch> Feed::examples() const {
  if (only_batch_) return {*only_batch_};
  const RowStarts rows = dataset_->starts(options_.split);
  std::vector<Batch> examples;
  for (const int64_t size : order_.batch_sizes()) {
    std::vector<int64_t> starts(size);
    for (int64_t i = 0; i < size; ++i) starts[i] = i % rows.rows * rows.stride;
    Chunk chunk;
    chunk.add(starts, options_);
    examples.push_back(gather(chunk)[0]);
  }
  return examples;
}

int64_t Feed::next_step_rows() const {
  if (is_uniform()) return full_step();
  return std::min(full_step(), rows_ - position_.row);
}

std::vector<int64_t> Feed::step_sizes() const {
  if (is_uniform()) return {full_step()};
  return RowOrder({.rows = rows_}, full_step(), false, 0).batch_sizes();
}

void Feed::seek(DataPosition position) {
  if (position.row >= rows_) position = {position.pass + 1, 0};
  position.row -= position.row % (full_step() / (is_uniform() ? options_.accumulate : 1));
  position_ = position;
  if (only_batch_) return;
  streamer_.reset();
  order_.seek(position);
  start();
}

}  // namespace stepgraph
