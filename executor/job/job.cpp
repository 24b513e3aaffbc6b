#include "stepgraph/executor/job/job.h"

#include <chrono>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <torch/optim/optimizer.h>

#include "stepgraph/collectives/differentiable.h"
#include "stepgraph/collectives/launch.h"
#include "stepgraph/executor/compiler/failures.h"
#include "stepgraph/executor/job/fit.h"
#include "stepgraph/executor/job/make_optimizer.h"
#include "stepgraph/executor/optim/update.h"
#include "stepgraph/graphs/torch/bridge.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/scope.h"

namespace stepgraph {
namespace {

namespace optim = torch::optim;

class Autocast {
 public:
  Autocast(c10::DeviceType device, bool enabled)
      : device_(device),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        type_before_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, enabled);
    at::autocast::set_autocast_dtype(device, at::kBFloat16);
  }
  ~Autocast() {
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, type_before_);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  at::ScalarType type_before_;
};

MathMode math_mode(const StepFile& file) {
  const bool tf32 = file.precision == Precision::tf32;
  return {.tf32_matmul = tf32,
          .tf32_convolution = tf32,
          .deterministic = file.deterministic,
          .cudnn_benchmark = !file.deterministic};
}

c10::Device choose_device(const JobOptions& options) {
  if (options.communicator && !options.device) return options.communicator->device();
  const c10::Device device = options.device.value_or(gpu_count() > 0 ? at::kCUDA : at::kCPU);
  const c10::Device usable = usable_device(device);
  if (!device.is_cuda() || device.has_index() || !Environment::read().rank) return usable;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(gpu_of_this_rank())};
}

}  // namespace

std::shared_ptr<Dataset> load_dataset(const StepFile& file, int ranks) {
  TargetKind target = TargetKind::numbers;
  if (file.loss && file.loss->kind == LossSpec::Kind::cross_entropy) target = TargetKind::classes;
  if (file.loss && file.loss->kind == LossSpec::Kind::binary_cross_entropy) {
    target = TargetKind::probabilities;
  }
  return load_dataset(file.data, target, file.seed, ranks);
}

ModelOptions model_options(c10::Device device, const std::shared_ptr<Communicator>& communicator) {
  if (!communicator) return {.device = device};
  return {device, communicator->size(),
          [communicator](const at::Tensor& tensor, const LayerCollective& call) {
            return differentiable(call.kind, tensor, *communicator, call.reduction, call.root);
          }};
}

std::shared_ptr<Job> Job::load(const std::filesystem::path& file, const JobOptions& options) {
  try {
    return std::shared_ptr<Job>(new Job(load_step_file(file, options.overrides), options));
  } catch (...) {
    rethrow_as_own("making the model and loading its data");
  }
}

Job::Job(StepFile file, const JobOptions& options)
    : file_(std::move(file)),
      device_(choose_device(options)),
      passes_(options.passes),
      communicator_(options.communicator) {
  const c10::DeviceGuard on_device(device_);
  if (!communicator_ && Environment::read().world_size > 1) {
    const std::chrono::duration<double> timeout(file_.collectives.timeout_s);
    communicator_ = Communicator::from_environment(
        {.device = device_,
         .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout),
         .priority = file_.streams.comm_priority});
  }
  if (communicator_ && !communicator_->has_peers()) communicator_.reset();
  dataset_ = load_dataset(file_, ranks());

  at::manual_seed(file_.seed);
  model_ =
      std::make_unique<Model>(file_, dataset_->layout(), model_options(device_, communicator_));
  at::manual_seed(file_.seed + rank());
  check_fit(file_, model_->summary(), *dataset_, ranks());

  if (file_.optimizer) {
    const std::vector<ParameterGroup> groups = model_->parameter_groups();
    optimizer_ = make_optimizer(*file_.optimizer, groups);
    for (const ParameterGroup& group : groups) {
      base_rates_.push_back(group.settings.lr);
      for (const NamedTensor& parameter : group.parameters) parameters_.push_back(parameter.tensor);
    }
    if (file_.collectives.shard_optimizer && communicator_)
      sharding_.emplace(*optimizer_, communicator_);
    if (const std::optional<double> clip = file_.optimizer->clip) {
      clip_ = at::full({}, *clip, at::dtype(at::kDouble).device(device_));
    }
  }
  training_feed_ = make_feed(Split::train);
}

Job::~Job() = default;

void Job::gather_optimizer_state() const {
  if (sharding_) sharding_->gather_state();
}

int Job::rank() const {
  return communicator_ ? communicator_->rank() : 0;
}

int Job::ranks() const {
  return communicator_ ? communicator_->size() : 1;
}

std::unique_ptr<Feed> Job::make_feed(Split split) const {
  return std::make_unique<Feed>(dataset_,
                                FeedOptions{.split = split,
                                            .batch = file_.data.batch,
                                            .shuffle = file_.data.shuffle && split == Split::train,
                                            .seed = file_.seed,
                                            .rank = rank(),
                                            .ranks = ranks(),
                                            .device = device_});
}

Inputs Job::inputs_of(const Batch& batch) const {
  Inputs inputs(batch.tensors);
  if (ranks() > 1 && batch.total_rows != file_.data.batch * ranks()) {
    inputs.push_back(static_cast<double>(batch.rows) / static_cast<double>(batch.total_rows));
  }
  return inputs;
}

Inputs Job::next_inputs() {
  const Batch batch = training_feed_->next();
  rows_drawn_ += batch.total_rows;
  return inputs_of(batch);
}

std::vector<Inputs> Job::examples() const {
  std::vector<Inputs> all;
  for (const Batch& batch : training_feed_->examples()) all.push_back(inputs_of(batch));
  return all;
}

void Job::begin_step() {
  if (optimizer_) {
    const double factor = file_.optimizer->schedule.factor(steps_);
    for (size_t i = 0; i < base_rates_.size(); ++i) {
      optim::OptimizerOptions& group = optimizer_->param_groups()[i].options();
      // A rate that the caller has set since the last step replaces the file's.
      if (group.get_lr() != base_rates_[i] * last_factor_) base_rates_[i] = group.get_lr();
      group.set_lr(base_rates_[i] * factor);
    }
    last_factor_ = factor;
  }
  ++steps_;
}

std::optional<double> Job::rate() const {
  if (!optimizer_) return std::nullopt;
  return optimizer_->param_groups()[0].options().get_lr();
}

Job::Forward Job::forward(const Inputs& inputs, bool training) const {
  const std::vector<at::Tensor> tensors = inputs.tensors();
  const size_t count = dataset_->layout().inputs.size();
  const Autocast autocast(device_.type(), file_.precision == Precision::bf16);
  Forward result{model_->forward(std::span(tensors).first(count), training)};
  if (file_.loss) result.loss = model_->loss(result.output, tensors.at(count));
  return result;
}

at::Tensor Job::compute(const Inputs& inputs) {
  const MathModeGuard math(math_mode(file_));
  const c10::AutoGradMode gradients(optimizer_ != nullptr);
  if (optimizer_) optimizer_->zero_grad();
  if (!file_.loss) return forward(inputs, true).output;
  at::Tensor loss = forward(inputs, true).loss;

  // With each rank's loss weighted by its share of the rows, plain sums give the mean over all.
  if (communicator_) {
    const Scope scope("loss");
    const c10::IValue& last = inputs[inputs.size() - 1];
    loss = loss * (last.isDouble() ? last.toDouble() : 1.0 / ranks());
  }
  const bool bf16 = file_.collectives.reduce_in_bf16;
  at::Tensor mean = communicator_ ? loss.detach().clone() : loss.detach();
  if (communicator_ && bf16)
    communicator_->all_reduce(mean).wait();  // the loss keeps its precision
  if (optimizer_) loss.backward();
  if (communicator_) {
    sum_gradients(parameters_, *communicator_, {.bf16 = bf16}, at::TensorList(&mean, bf16 ? 0 : 1));
  }
  return mean;
}

void Job::update() {
  if (!optimizer_) return;
  if (clip_.defined()) clip_grad_norm(parameters_, clip_);
  stepgraph::update(*optimizer_);
}

CompileOptions Job::compile_options() const {
  CompileOptions options{.device = device_,
                         .streams = model_->streams(),
                         .passes = passes_,
                         .measure_when_out_of_memory = true,
                         .check = false,
                         .exclusive_weights = true};
  if (optimizer_) options.optimizers = {optimizer_.get()};
  for (const NamedTensor& entry : model_->state_dict()) options.replicated.push_back(entry.tensor);
  options.passes.bucket_bytes = static_cast<int64_t>(file_.collectives.bucket_mb * (1 << 20));
  return options;
}

Executor Job::compile(const CompileOptions& options) {
  const auto step = [this](const Inputs& inputs) {
    std::vector<at::Tensor> outputs{compute(inputs)};
    update();
    return outputs;
  };
  const std::vector<Inputs> batches = examples();
  Executor executor(step, batches[0], options);
  for (const Inputs& batch : batches) executor.prepare(batch);
  executor.attach(shared_from_this());
  return executor;
}

void Job::compile_evaluation() {
  // The batch's mean loss and its count of right predictions.
  const auto step = [this](const Inputs& inputs) {
    const MathModeGuard math(math_mode(file_));
    const c10::NoGradGuard no_grad;
    const auto [output, loss] = forward(inputs, false);
    const at::Tensor correct = model_->is_classifier()
                                   ? model_->correct(output, inputs.tensors().back())
                                   : at::zeros_like(loss);
    return std::vector{at::stack({loss.to(at::kDouble), correct.to(at::kDouble)})};
  };
  CompileOptions options = compile_options();
  options.optimizers.clear();
  options.replicated.clear();
  options.streams.orderings.clear();
  validation_feed_ = make_feed(Split::validation);
  const std::vector<Batch> batches = validation_feed_->examples();
  Executor executor(step, inputs_of(batches[0]), options);
  for (const Batch& batch : batches) executor.prepare(inputs_of(batch));
  evaluator_ = std::move(executor);
}

std::optional<Evaluation> Job::evaluate() {
  const int64_t rows = dataset_->rows(Split::validation);
  if (!file_.loss || rows == 0) return std::nullopt;
  const c10::DeviceGuard on_device(device_);
  if (!evaluator_) compile_evaluation();

  const at::Tensor sums = at::zeros({2}, at::dtype(at::kDouble).device(device_));
  for (int64_t i = 0; i < validation_feed_->batches_per_pass(); ++i) {
    const Batch batch = validation_feed_->next();
    const at::Tensor result = evaluator_->replay(inputs_of(batch)).output();
    if (batch.rows == 0) continue;
    sums[0].add_(result[0], batch.rows);
    sums[1].add_(result[1]);
  }
  if (communicator_) communicator_->all_reduce(sums).synchronize();

  const at::Tensor means = sums.cpu() / rows;
  Evaluation evaluation{.rows = rows, .loss = means[0].item<double>()};
  if (model_->is_classifier()) {
    const auto each_row =
        static_cast<double>(c10::multiply_integers(dataset_->layout().target->shape));
    evaluation.accuracy = means[1].item<double>() / each_row;
  }
  return evaluation;
}

int64_t Job::evaluation_captures() const {
  return evaluator_ ? evaluator_->captures() : 0;
}

}  // namespace stepgraph
