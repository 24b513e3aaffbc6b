// A block goes through its bands of rows. In each it makes one sweep along the row for each stage
// of reductions, and a last one for the effects. A sweep computes what it needs again from the
// loaded vectors, and the compiler keeps what is worth keeping.
#include <algorithm>
#include <limits>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

using Marks = std::vector<bool>;
using Instructions = std::vector<const Instruction*>;

class Writer {
 public:
  Writer(const Loop& loop, const Tiling& tiling, const Link& link)
      : loop_(loop), tiling_(tiling), link_(link), by_rows_(loop.reduces_rows()) {
    loop_.columns = tiling.columns;
    per_row_ = loop_.per_row();
    for (const Instruction& value : loop_.values) {
      int stage = 0;
      for (const int argument : value.arguments) stage = std::max(stage, stages_[argument]);
      stages_.push_back(stage + (is_row_reduction(value.op) ? 1 : 0));
    }
  }

  std::string run() && {
    declare();
    if (!link_.chained && !is_staged()) begin();
    const Marks all = is_staged()
                          ? needs(mapped(loop_.effects, [](const auto& each) { return &each; }))
                          : Marks(loop_.values.size(), true);
    if (tiling_.chunks == 1) load_vectors(all, true);
    const int64_t step = tiling_.bands * tiling_.band_rows();
    if (step < tiling_.rows && !is_staged()) {
      const bool only_sums = std::ranges::all_of(
          loop_.effects, [](const Instruction& effect) { return effect.op == Op::column_sum; });
      line("#pragma unroll {}", only_sums && !by_rows_ ? 2 : 1);
      line("for (Index first = start, turn = 0; first < {}; first += {}, turn ^= 1) {{",
           tiling_.rows, step);
    } else {
      line("{{ const Index first = start, turn = 0;");
    }
    if (tiling_.chunks == 1) load_vectors(all, false);
    if (loop_.matmul() != nullptr) finish_matmul();
    if (link_.chained && loop_.matmul() == nullptr) line("look_ahead();");
    if (by_rows_) reduce_rows();
    write_effects();
    line("}}");
    write_totals();
    return std::move(text_);
  }

  std::string prefetch() && {
    declare();
    line("const Index first = start;");
    open_slots();
    for (const Instruction& value : loop_.values) {
      if (value.op != Op::load || in_every_row(value) || reach(value) != Reach::vector) continue;
      line("if (lane * width * sizeof(*p{}) % 64 == 0) prefetch({});", operand(value),
           address(value, "column"));
    }
    line("}}");
    return std::move(text_);
  }

 private:
  template <typename... Parts>
  void line(fmt::format_string<Parts...> format, Parts&&... parts) {
    text_ += fmt::format(format, std::forward<Parts>(parts)...) + '\n';
  }

  int number_of(const Instruction& value) const {
    return static_cast<int>(&value - loop_.values.data());
  }
  int operand(const Instruction& access) const {
    return static_cast<int>(std::ranges::find(accesses_, &access) - accesses_.begin());
  }
  static std::string_view kept_type(const Instruction& value) {
    return cuda_type(widened(value.type));
  }
  bool is_staged() const { return !link_.handed_over.empty(); }
  bool is_handed_over(int value) const { return std::ranges::count(link_.handed_over, value) > 0; }
  int summed_slots() const { return tiling_.slots_go_down ? 1 : tiling_.slots; }

  void declare() {
    // With room for the threads that reach past the end.
    constexpr int64_t small = (int64_t{1} << 31) - (int64_t{1} << 20);
    bool large = loop_.elements > small;
    loop_.for_each_access([&](const Instruction& access) {
      line("auto* const p{0} = static_cast<{1}*>(operands[{0}]);", accesses_.size(),
           cuda_type(access.view.dtype));
      accesses_.push_back(&access);
      large = large || access.view.extent() / size_of(access.view.dtype) > small;
    });
    line("using Index = {};", large ? "unsigned long long" : "unsigned");
    line("constexpr int width = {}, slots = {}, lanes = {}, groups = {};", tiling_.width,
         tiling_.slots, tiling_.lanes, tiling_.groups);
    line("const Index lane = threadIdx.x {};", tiling_.transposed ? "/ groups" : "% lanes");
    line("const Index group = threadIdx.x{} {};", is_staged() ? " % (groups * lanes)" : "",
         tiling_.transposed ? "% groups" : "/ lanes");
    declare_place();
    if (by_rows_) line("using Row = Group<lanes, groups, {}>;", tiling_.transposed);
    for (const Instruction& effect : loop_.effects) {
      if (effect.op == Op::atomic_max) line("float largest{} = 0;", operand(effect));
      if (effect.op != Op::column_sum) continue;
      line("{} sums{}[{}][width] = {{}};", kept_type(effect), operand(effect), summed_slots());
    }
  }

  void declare_place() {
    if (is_staged()) {
      line("const Index tile = block.place, start = block.start, end = block.end;");
      return;
    }
    line("const Index tile = block % {0}, band = block / {0};", tiling_.tiles);
    if (const int64_t rows = tiling_.matrix_rows; rows > 0 && rows < tiling_.rows) {
      line("const Index matrix = band / {0}, top = band % {0} * {1};",
           ceil_div(rows, tiling_.band_rows()), tiling_.band_rows());
      line("const Index start = matrix * {0} + top, end = (matrix + 1) * {0};", rows);
    } else {
      line("const Index matrix = 0, start = band * {}, top = start, end = {};", tiling_.band_rows(),
           tiling_.rows);
    }
  }

  std::string factor_address(const Instruction& factor) const {
    return fmt::format("p{} + matrix * {}LL", operand(factor), batch_stride(factor.view));
  }

  void begin() {
    if (!loop_.early) line("wait();");
    if (loop_.matmul() != nullptr) {
      line("{} multiplier;", matmul_type(loop_, link_.taken));
      line("multiplier.begin({}, tile * {});", factor_address(loop_.right()), loop_.tile.columns);
    }
    if (loop_.early) line("wait();");
  }

  // After the loop's other loads, which are in flight meanwhile.
  void finish_matmul() {
    for (int twin = 0; const int value : link_.handed_over) {
      line("Pack<{1}, width> x{0}[slots];\nresults.take(x{0}, {2});", value,
           cuda_type(link_.handed_as), twin++);
    }
    if (is_staged()) return;
    if (link_.taken) {
      line("look_ahead();");
      line("multiplier.finish(shared_at<{}>({}), 0);", cuda_type(loop_.left().type),
           link_.taken->offset);
    } else {
      line("multiplier.finish({}, top);", factor_address(loop_.left()));
      if (link_.chained) line("look_ahead();");
    }
    line("Pack<float, width> x{}[slots] = {{}};", number_of(*loop_.matmul()));
    open_slots();
    line("x{}[k] = multiplier.template totals<width>(group, column % {});\n}}",
         number_of(*loop_.matmul()), loop_.tile.columns);
  }

  int block_columns() const { return summed_slots() * tiling_.lanes * tiling_.width; }
  bool is_tiled() const { return loop_.tile.rows > 0; }

  // A tile leaves out the tests that its sizes settle, since its time is mostly instructions.
  std::string past_rows() const {
    const bool has_idle_groups = !is_tiled() || tiling_.threads() < 32 * loop_.tile.warps();
    const bool is_ragged = !is_tiled() || tiling_.matrix_rows % tiling_.band_rows() != 0;
    return fmt::format("{} || {}", has_idle_groups ? "group >= groups" : "false",
                       is_ragged ? "row >= end" : "false");
  }

  // Defines `row` and `column`, which may lie past the end.
  void open_all_slots(bool in_every_row = false) {
    line("#pragma unroll\nfor (int k = 0; k < {}; ++k) {{",
         in_every_row ? summed_slots() : tiling_.slots);
    if (!in_every_row) {
      const std::string_view down = tiling_.slots_touch ? " * slots + k" : " + k * groups";
      line("const Index row = first + group{};", tiling_.slots_go_down ? down : "");
    }
    const std::string_view part = tiling_.chunks > 1 ? "chunk" : "tile";
    line("const Index column = ({} * lanes + lane) * width;",
         tiling_.slots_go_down ? std::string(part) : fmt::format("({} * slots + k)", part));
  }

  // Only those inside, with the `count` of elements there.
  void open_slots(bool in_every_row = false) {
    open_all_slots(in_every_row);
    line("if ({}{}) continue;", in_every_row ? "" : past_rows() + " || ",
         is_tiled() && tiling_.columns % block_columns() == 0
             ? "false"
             : fmt::format("column >= {}", tiling_.columns));
    const int64_t ragged = tiling_.columns % tiling_.width;
    line("const int count = {}width;",
         ragged == 0 ? "" : fmt::format("column == {} ? {} : ", tiling_.columns - ragged, ragged));
  }

  std::string address(const Instruction& access, std::string_view column) const {
    const auto [rows, columns] = *split_at(access.view, tiling_.columns);
    std::string row = "row";
    if (!is_element_access(access.op)) {
      row = fmt::format("Index(v{})", access.arguments[0]);
      if (const int64_t pieces = access.view.sizes.back() / tiling_.columns; pieces > 1)
        row = fmt::format("({0} * {1} + row % {1})", row, pieces);
    }
    return fmt::format("(p{} + ({} + {}))", operand(access), offset_of(rows, row),
                       offset_of(columns, column));
  }

  Reach reach(const Instruction& access) const {
    return reach_of(*split_at(access.view, tiling_.columns), tiling_.width);
  }

  // The arguments that end a call of a `_vector` or an `_each` function.
  std::pair<std::string_view, std::string> transfer(const Instruction& access) const {
    if (reach(access) == Reach::vector) return {"vector", "count, " + address(access, "column")};
    return {"each",
            fmt::format("count, [&](int j) {{ return {}; }}", address(access, "column + j"))};
  }

  std::string load_call(const Instruction& access) const {
    const auto [kind, arguments] = transfer(access);
    return fmt::format("load_{}<{}, width>({})", kind, cuda_type(access.type), arguments);
  }

  bool is_shared(const Instruction& draw) const {
    return tiling_.shares_draws && runs_down(loop_, draw, tiling_.columns);
  }

  std::string draw_call(const Instruction& draw, int width) const {
    const auto argument = [&](int place) -> auto& { return loop_.values[draw.arguments[place]]; };
    const auto constant = [&](int place) { return static_cast<int64_t>(argument(place).number); };
    const RowsAndColumns places = *split_at(draw.view, tiling_.columns);
    const bool in_fours =
        width >= 4 && constant(4) >= 4 && reach_of(places, width) == Reach::vector;
    return fmt::format("{}, {}ULL, {}, {}>(*p{}, *p{}, [&](int j) {{ return {} + {} + {}; }})",
                       is_shared(draw) ? fmt::format("bernoulli_down<{}", width)
                                       : fmt::format("bernoulli<{}, {}", width, in_fours),
                       constant(2), constant(3), constant(4), operand(argument(0)),
                       operand(argument(1)), draw.view.offset, offset_of(places.rows, "row"),
                       offset_of(places.columns, "column + j"));
  }

  std::string load_if(std::string_view wanted, const Instruction& access,
                      std::string_view column) const {
    return fmt::format("{} ? static_cast<{}>(*{}) : 0", wanted, kept_type(access),
                       address(access, column));
  }

  static std::string in_table(const Instruction& access) {
    return fmt::format("required(v{0} >= 0 && v{0} < {1})", access.arguments[0],
                       access.view.sizes[0]);
  }

  // Loads that are the same in every row are made once, before the bands.
  bool in_every_row(const Instruction& load) const {
    return tiling_.chunks == 1 &&
           distinct_elements(split_at(load.view, tiling_.columns)->rows) == 1;
  }

  bool is_row_value(int value) const { return by_rows_ && per_row_[value]; }

  // All loads come before any use, so that they are in flight together.
  void load_vectors(const Marks& needed, bool every_row) {
    start_loads(needed, every_row);
    for (const Instruction& value : loop_.values) {
      if (every_row || !needed[number_of(value)]) continue;
      if (value.op == Op::low_rank) multiply_low_rank(value);
      if (value.op != Op::bernoulli) continue;
      line("Pack<bool, width> x{}[slots] = {{}};", number_of(value));
      is_shared(value) ? open_all_slots() : open_slots();
      line("x{}[k] = {};\n}}", number_of(value), draw_call(value, tiling_.width));
    }
  }

  void multiply_low_rank(const Instruction& value) {
    const Instruction& left = loop_.values[value.arguments[0]];
    const Instruction& right = loop_.values[value.arguments[1]];
    line("Pack<{}, width> x{}[slots];", cuda_type(value.type), number_of(value));
    line("low_rank<{}>(x{}, p{}, p{}, first + group / 4 * 16, tile * lanes * width);",
         sides_of(left.view, right.view), number_of(value), operand(left), operand(right));
  }

  void start_loads(const Marks& needed, bool every_row) {
    Instructions loads;
    for (const Instruction& value : loop_.values) {
      const int number = number_of(value);
      if (value.op != Op::load || !needed[number] || is_row_value(number) ||
          in_every_row(value) != every_row) {
        continue;
      }
      loads.push_back(&value);
      line("Pack<{}, {}> x{}[slots] = {{}};", cuda_type(value.type),
           reach(value) == Reach::repeated ? 1 : tiling_.width, number);
    }
    if (loads.empty()) return;
    open_slots(every_row);
    for (const Instruction* load : loads) {
      if (reach(*load) == Reach::repeated) {
        line("x{}[k].set(0, *{});", number_of(*load), address(*load, "column"));
      } else {
        line("x{}[k] = {};", number_of(*load), load_call(*load));
      }
    }
    line("}}");
  }

  std::string element(const Instruction& value) const {
    if (is_handed_over(number_of(value)) || value.op == Op::low_rank)
      return fmt::format("element(x{}[k], j)", number_of(value));
    if (value.op == Op::cast && is_handed_over(value.arguments[0]) && value.type == link_.handed_as)
      return fmt::format("v{}", value.arguments[0]);
    if (is_staged() && may_approximate(loop_, value)) return approximation(value);
    if (value.op == Op::column) return "column + j";
    if (value.op == Op::gather) return fmt::format("element(x{}, j)", number_of(value));
    if (is_matmul(value.op) || value.op == Op::bernoulli)
      return fmt::format("x{}[k][j]", number_of(value));
    if (value.op != Op::load) return arithmetic(value);
    return fmt::format("element(x{}[{}], {})", number_of(value),
                       in_every_row(value) && tiling_.slots_go_down ? "0" : "k",
                       reach(value) == Reach::repeated ? "0" : "j");
  }

  void define(const Instruction& value, std::string_view expression) {
    line("const {} v{} = {};", kept_type(value), number_of(value), expression);
  }

  // What is needed for these instructions within a sweep: it ends at values of the whole row.
  Marks needs(const Instructions& users) const {
    Marks needed(loop_.values.size());
    for (const Instruction* user : users) {
      for (const int argument : user->arguments) needed[argument] = true;
    }
    for (int value = static_cast<int>(needed.size()); value-- > 0;) {
      if (is_row_value(value) || loop_.values[value].op == Op::factor) needed[value] = false;
      if (!needed[value] || is_handed_over(value)) continue;
      for (const int argument : loop_.values[value].arguments) needed[argument] = true;
    }
    return needed;
  }

  bool writes_vector(const Instruction& user) const {
    return (user.op == Op::store && !stores_down(user)) || user.op == Op::scatter_add ||
           user.op == Op::hold;
  }

  void sweep(const Instructions& users) {
    if (users.empty()) return;
    const Marks needed = needs(users);
    if (tiling_.chunks > 1) {
      line("#pragma unroll 1\nfor (Index chunk = 0; chunk < {}; ++chunk) {{", tiling_.chunks);
      load_vectors(needed, false);
    }
    for (const Instruction* user : users) {
      if (stores_down(*user))
        line("{} down{}[slots][width] = {{}};", kept_type(*user), operand(*user));
    }
    open_slots();
    for (const Instruction& value : loop_.values) {
      const int number = number_of(value);
      if (!needed[number]) continue;
      if (per_row_[number]) define(value, element(value));
      if (value.op != Op::gather) continue;
      line("Pack<{}, width> x{}{{}};", cuda_type(value.type), number);
      line("if ({}) x{} = {};", in_table(value), number, load_call(value));
    }
    for (const Instruction* user : users) {
      if (!writes_vector(*user)) continue;
      line("{} y{}[width];", kept_type(*user), operand(*user));
    }
    line("#pragma unroll\nfor (int j = 0; j < width; ++j) {{");
    for (const Instruction& value : loop_.values) {
      if (needed[number_of(value)] && !per_row_[number_of(value)]) define(value, element(value));
    }
    for (const Instruction* user : users) take_element(*user);
    line("}}");
    for (const Instruction* user : users) write_vector(*user);
    line("{}", tiling_.chunks > 1 ? "}}" : "}");
    for (const Instruction* user : users) {
      if (stores_down(*user)) store_down(*user);
    }
  }

  // Vectors of rows have to start where a band does.
  bool stores_down(const Instruction& user) const {
    return tiling_.slots_touch && is_transposed(user, tiling_.columns) &&
           (tiling_.matrix_rows % 4 == 0 || tiling_.matrix_rows == tiling_.rows);
  }

  void store_down(const Instruction& store) {
    const std::string_view place =
        "[&](int r, int c) { const Index row = first + group / 4 * 16 + r, column = tile * lanes * "
        "width + c;";
    line("store_transposed<{}>(down{},", cuda_type(store.type), operand(store));
    line("{} return row < end && column < {} ? int(smaller<Index>(end - row, 4)) : 0; }},", place,
         tiling_.columns);
    line("{} return {}; }});", place, address(store, "column"));
  }

  static std::string_view rule_of(const Instruction& reduction) {
    return reduction.op == Op::row_max ? "Max" : "Sum";
  }

  void take_element(const Instruction& user) {
    const int value = user.arguments[user.op == Op::scatter_add ? 1 : 0];
    if (user.op == Op::require) {
      line("if (j < count) required(v{});", value);
    } else if (user.op == Op::column_sum) {
      line("sums{}[{}][j] += v{};", operand(user), tiling_.slots_go_down ? "0" : "k", value);
    } else if (user.op == Op::atomic_max) {
      line("if (j < count) largest{0} = larger(largest{0}, v{1});", operand(user), value);
    } else if (stores_down(user)) {
      line("down{}[k][j] = v{};", operand(user), value);
    } else if (is_effect(user.op)) {
      line("y{}[j] = v{};", operand(user), value);
    } else {
      line("if (j < count) r{0} = {1}::of(r{0}, v{2});", number_of(user), rule_of(user), value);
    }
  }

  void write_vector(const Instruction& user) {
    if (!writes_vector(user)) return;
    if (user.op == Op::hold) {
      line("{}<{}, {}>(y{}, count, shared_at<{}>({}) + group * {} + column);",
           link_.sends_to ? "send" : "hold", link_.sends_to.value_or(link_.cluster), link_.readers,
           operand(user), cuda_type(user.type), link_.left->offset, link_.left->leading);
      return;
    }
    const auto [kind, arguments] = transfer(user);
    if (user.op == Op::store) {
      line("store_{}<{}>(y{}, {});", kind, cuda_type(user.type), operand(user), arguments);
    } else {
      line("if (v{} && {}) add_{}(y{}, {});", user.arguments[2], in_table(user), kind,
           operand(user), arguments);
    }
  }

  // Each thread computes the one element for itself.
  void pick(const Instruction& value) {
    const int number = number_of(value);
    line("{} v{} = 0;", kept_type(value), number);
    line("if (live && v{0} >= 0 && v{0} < {1}) {{\nconst Index column = v{0}, j = 0;",
         value.arguments[1], tiling_.columns);
    const Marks needed = needs({&value});
    for (const Instruction& source : loop_.values) {
      if (!needed[number_of(source)]) continue;
      if (source.op == Op::gather) {
        define(source, load_if(in_table(source), source, "column"));
      } else if (source.op == Op::bernoulli) {
        define(source, draw_call(source, 1) + "[0]");
      } else if (is_matmul(source.op)) {
        define(source, "multiplier.template totals<1>(group, column)[0]");
      } else {
        define(source, source.op == Op::load ? "*" + address(source, "column") : element(source));
      }
    }
    line("v{} = v{};\n}}", number, value.arguments[0]);
  }

  void reduce_stage(int stage) {
    Instructions reductions;
    for (const Instruction& value : loop_.values) {
      if (stages_[number_of(value)] != stage) continue;
      if (value.op == Op::pick) pick(value);
      if (value.op != Op::row_sum && value.op != Op::row_max) continue;
      reductions.push_back(&value);
      // Two places in turn, since a slow warp may still read the last row's.
      line("__shared__ {} shared{}[2][Row::places];", kept_type(value), number_of(value));
      const double least = -std::numeric_limits<double>::infinity();
      line("{} r{} = {};", kept_type(value), number_of(value),
           literal(value.op == Op::row_max ? least : 0, value.type));
    }
    if (reductions.empty()) return;
    sweep(reductions);
    for (const Instruction* value : reductions) {
      line("r{0} = Row::post<{1}>(r{0}, shared{0}[turn]);", number_of(*value), rule_of(*value));
    }
    line("Row::meet();");
    for (const Instruction* value : reductions) {
      define(*value, fmt::format("Row::collect<{1}>(r{0}, shared{0}[turn])", number_of(*value),
                                 rule_of(*value)));
    }
  }

  void reduce_rows() {
    line("const Index row = first + group;\nconst bool live = group < groups && row < end;");
    for (int stage = 0; stage <= std::ranges::max(stages_); ++stage) {
      reduce_stage(stage);
      for (const Instruction& value : loop_.values) {
        const int number = number_of(value);
        if (stages_[number] != stage || !per_row_[number] || is_row_reduction(value.op)) continue;
        define(value, value.op == Op::load ? load_if("live", value, "0") : arithmetic(value));
      }
    }
    if (loop_.has(Op::pick)) line("Row::meet();");  // before a store changes what was picked
  }

  void write_effects() {
    Instructions swept;
    for (const Instruction& effect : loop_.effects) {
      const int value = effect.arguments[0];
      if (effect.op == Op::require && is_row_value(value)) {
        line("if (live && lane == 0) required(v{});", value);
      } else if (effect.op == Op::store && is_row_value(value) &&
                 repeats_along_rows(effect.view, loop_)) {
        line("if (live && lane == 0) *{} = v{};", address(effect, "0"), value);
      } else {
        swept.push_back(&effect);
      }
    }
    sweep(swept);
  }

  void write_totals() {
    for (const Instruction& effect : loop_.effects) {
      if (effect.op == Op::atomic_max) line("raise_to(p{0}, largest{0});", operand(effect));
      if (effect.op == Op::column_sum) write_column_sums(effect);
    }
  }

  void write_column_sums(const Instruction& effect) {
    const int64_t rows = effect.view.sizes[0];
    const int64_t apart = effect.view.strides[0];
    const std::string place =
        fmt::format("p{0} + {1} * {2} + tile * {3}, {4}LL - tile * {3}", operand(effect),
                    is_staged() ? "0" : "band", apart, block_columns(), tiling_.columns);
    if (is_staged()) {
      line("results.template write_column_sums<{}, {}>(sums{}, {});", rows, apart, operand(effect),
           place);
      return;
    }
    line("write_column_sums<lanes, groups>(sums{}, {});", operand(effect), place);
    if (rows == tiling_.bands) return;
    line("clear_spare_sums<{}, {}>({}, {}, ({} - band) / {});", block_columns(), tiling_.threads(),
         place, tiling_.bands * apart, rows - 1, tiling_.bands);
  }

  Loop loop_;
  const Tiling& tiling_;
  const Link& link_;
  bool by_rows_;
  Marks per_row_;
  std::vector<int> stages_;  // how many reductions come before each value, one after another
  Instructions accesses_;
  std::string text_;
};

}  // namespace

std::string function_body(const Loop& loop, const Tiling& tiling, const Link& link) {
  return Writer(loop, tiling, link).run();
}

std::string prefetch_body(const Loop& loop, const Tiling& tiling, const Link& link) {
  return Writer(loop, tiling, link).prefetch();
}

}  // namespace stepgraph::loops
