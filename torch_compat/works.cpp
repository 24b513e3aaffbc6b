#include "stepgraph/torch_compat/works.h"

#include <algorithm>

#include <c10/cuda/CUDAStream.h>

#include "stepgraph/support/cuda.h"

namespace stepgraph {
namespace {

class EndedWork final : public c10d::Work {
 public:
  EndedWork(std::vector<at::Tensor> tensors, std::optional<int> source)
      : tensors_(std::move(tensors)), source_(source) {
    if (!tensors_.empty() && tensors_[0].is_cuda())
      stream_ = c10::cuda::getCurrentCUDAStream(tensors_[0].device().index());
    finish();
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }

  void synchronize() override {
    if (stream_) {
      const c10::DeviceGuard on_device(stream_->device());
      if (const auto now = c10::cuda::getCurrentCUDAStream(); now != *stream_ && !is_capturing(now))
        order_streams(*stream_, now);
    }
    c10d::Work::synchronize();
  }

  std::vector<at::Tensor> result() override { return tensors_; }
  int sourceRank() const override { return source_ ? *source_ : c10d::Work::sourceRank(); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(tensors_);
    return future;
  }

 private:
  std::vector<at::Tensor> tensors_;
  std::optional<int> source_;
  std::optional<c10::cuda::CUDAStream> stream_;
};

class AllWorks final : public c10d::Work {
 public:
  explicit AllWorks(std::vector<WorkPointer> works) : works_(std::move(works)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    return std::ranges::all_of(works_,
                               [&](const WorkPointer& work) { return work->wait(timeout); });
  }

 private:
  std::vector<WorkPointer> works_;
};

class PutOffWork final : public c10d::Work {
 public:
  explicit PutOffWork(std::function<WorkPointer(Demand)> resolve) : resolve_(std::move(resolve)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const WorkPointer work = resolve_(timeout == kNoTimeout ? Demand::wait : Demand::other);
    return !work || work->wait(timeout);
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return resolve_(Demand::future)->getFuture();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return resolve_(Demand::future)->getFutureResult();
  }

  bool isCompleted() override { return real()->isCompleted(); }
  bool isSuccess() const override { return real()->isSuccess(); }
  std::exception_ptr exception() const override { return real()->exception(); }
  int sourceRank() const override { return real()->sourceRank(); }
  std::vector<at::Tensor> result() override { return real()->result(); }
  void synchronize() override { real()->synchronize(); }
  void blockCurrentStream() override { real()->blockCurrentStream(); }
  void abort() override { real()->abort(); }
  float getDuration() const override { return real()->getDuration(); }
  uint64_t getSequencenumber() const override { return real()->getSequencenumber(); }

 private:
  WorkPointer real() const { return resolve_(Demand::other); }

  std::function<WorkPointer(Demand)> resolve_;
};

}  // namespace

WorkPointer ended(std::vector<at::Tensor> tensors, std::optional<int> source) {
  return c10::make_intrusive<EndedWork>(std::move(tensors), source);
}

WorkPointer all_of(std::vector<WorkPointer> works) {
  std::erase(works, nullptr);
  return works.size() == 1 ? works[0]
                           : WorkPointer(c10::make_intrusive<AllWorks>(std::move(works)));
}

WorkPointer put_off(std::function<WorkPointer(Demand)> resolve) {
  return c10::make_intrusive<PutOffWork>(std::move(resolve));
}

bool is_put_off(const c10d::Work& work) {
  return dynamic_cast<const PutOffWork*>(&work) != nullptr;
}

}  // namespace stepgraph
