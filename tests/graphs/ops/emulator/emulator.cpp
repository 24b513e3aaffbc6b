#include "stepgraph/tests/graphs/ops/emulator/emulator.h"

#include <algorithm>
#include <map>
#include <regex>

#include <dlfcn.h>
#include <fmt/format.h>
#include <torch/library.h>

#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/loops/matmul.h"
#include "stepgraph/graphs/ops/attention.h"
#include "stepgraph/graphs/ops/convolution.h"
#include "stepgraph/graphs/ops/fp8.h"
#include "stepgraph/graphs/ops/launch.h"
#include "stepgraph/graphs/ops/loops.h"
#include "stepgraph/graphs/ops/max_pool.h"
#include "stepgraph/graphs/ops/sort.h"
#include "stepgraph/kernels/sources.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/graphs/ops/emulator/threads.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph::test {
namespace {

// Each `asm` statement becomes a call of the function that cuda.cuh has for its instruction.
std::string without_assembly(std::string text) {
  static const std::regex statement(R"re(asm(?: volatile)?\("([\w.]+)[^"]*"([^;]*)\);)re");
  static const std::regex operand(R"re("[=+]?\w"(\([^()]*\)))re");
  for (std::smatch found; std::regex_search(text, found, statement);) {
    std::string name = found[1];
    std::ranges::replace(name, '.', '_');
    std::vector<std::string> operands(
        std::sregex_token_iterator(found[2].first, found[2].second, operand, 1), {});
    text.replace(found.position(), found.length(),
                 fmt::format("ptx::{}({});", name, fmt::join(operands, ", ")));
  }
  return std::regex_replace(text, std::regex(R"(extern (__shared__ char \w+)\[\])"),
                            fmt::format("$1[{}]", loops::most_shared_bytes));
}

}  // namespace

class EmulatedLoops::State {
 public:
  State() {
    for (const DeviceSource& source : device_sources()) {
      folder_.write(source.name, without_assembly(source.text));
    }
    std::filesystem::copy(repository_file("tests/graphs/ops/emulator/tensor_cores.cuh"),
                          folder_.path(), std::filesystem::copy_options::overwrite_existing);
    stand_in_for("loops_", [this](torch::jit::Stack& stack) {
      const loops::BoundLoops call(stack);
      launch(loops::generate(call.loops), call.addresses());
    });
    stand_in_for("attention_", [this](torch::jit::Stack& stack) {
      const loops::BoundAttention bound(stack);
      launch(bound.call.kernels().at(0), loops::addresses_of(bound.operands));
    });
    stand_in_for("quantize_", [this](torch::jit::Stack& stack) {
      const loops::BoundQuantize bound(stack);
      launch(bound.call.kernel(), loops::addresses_of(bound.operands));
    });
    stand_in_for("convolution_", [this](torch::jit::Stack& stack) {
      loops::BoundConvolution bound(stack);
      const loops::ConvolutionKernels generated = kernels_of(bound.call);
      const std::vector<void*> addresses = bound.addresses_for(generated);
      for (const loops::LoopKernel& kernel : generated.kernels) launch(kernel, addresses);
    });
    stand_in_for("max_pool_", [this](torch::jit::Stack& stack) {
      const loops::BoundMaxPool bound(stack);
      launch(bound.call.kernel(), loops::addresses_of(bound.operands));
    });
    stand_in_for("sort_", [this](torch::jit::Stack& stack) {
      const loops::BoundSort bound(stack);
      for (const loops::LoopKernel& kernel : bound.call.kernels())
        launch(kernel, loops::addresses_of(bound.operands));
    });
  }

  int64_t launches = 0;

 private:
  using Run = std::function<void(torch::jit::Stack&)>;

  struct Launcher : c10::OperatorKernel {
    explicit Launcher(Run given) : run(std::move(given)) {}
    void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                    torch::jit::Stack* stack) const {
      run(*stack);
    }
    Run run;
  };

  void stand_in_for(const char* name, Run run) {
    library_.impl(
        name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Launcher>(std::move(run))));
  }

  struct Loaded {
    emulated::Machine* machine = nullptr;
    void (*body)(const void*) = nullptr;
  };

  // A vector that is not aligned, or an index outside an array, ends the process with its place.
  Loaded compile(const std::string& text, const std::string& kernel) const {
    const std::string name = folder_.write(fmt::format("kernel{}.cpp", loaded_.size()),
                                           text + R"(extern "C" void body(const void* at) { )" +
                                               kernel + "(*static_cast<const Operands*>(at)); }");
    const std::string command = fmt::format(
        "$(scripts/compiler.sh) -std=c++20 -w -shared -fPIC -fno-gnu-unique "
        "-fsanitize=alignment,bounds -fno-sanitize-recover -include '{0}' '{1}' -o '{1}.so'",
        repository_file("tests/graphs/ops/emulator/cuda.cuh").string(), name);
    // NOLINTNEXTLINE(bugprone-command-processor): it holds only paths of the test's own
    const bool built = std::system(command.c_str()) == 0;
    void* library = built ? dlopen((name + ".so").c_str(), RTLD_NOW) : nullptr;
    if (library == nullptr) throw Error("The host cannot build this kernel:\n" + text);
    return {static_cast<emulated::Machine*>(dlsym(library, "machine")),
            reinterpret_cast<void (*)(const void*)>(dlsym(library, "body"))};
  }

  void launch(const loops::LoopKernel& kernel, const std::vector<void*>& addresses) {
    const auto& [source, grid] = kernel;
    TORCH_CHECK(grid.cluster == 1, "the emulator has no clusters");
    if (!loaded_.contains(source.text))
      loaded_.emplace(source.text, compile(source.text, source.name));
    const auto [machine, body] = loaded_.at(source.text);
    *machine = {.threads = static_cast<unsigned>(grid.threads)};
    run_grid(*machine, grid.blocks, ++launches % 2 == 0, body, addresses.data());
    TORCH_CHECK(machine->failed_assertion == nullptr, machine->failed_assertion);
  }

  TemporaryFolder folder_;
  std::map<std::string, Loaded> loaded_;
  torch::Library library_ = MAKE_TORCH_LIBRARY_IMPL(stepgraph, CPU);
};

EmulatedLoops::EmulatedLoops() : state_(std::make_unique<State>()) {}

EmulatedLoops::~EmulatedLoops() = default;

int64_t EmulatedLoops::launches() const {
  return state_->launches;
}

}  // namespace stepgraph::test
