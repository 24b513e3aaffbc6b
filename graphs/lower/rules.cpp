#include "stepgraph/graphs/lower/rules.h"

#include <algorithm>
#include <cmath>

#include "stepgraph/support/mapped.h"

namespace stepgraph::lower {

Rules& registered_rules() {
  static Rules rules;
  return rules;
}

const Rule* rule_for(const Node& node) {
  const Rules& rules = registered_rules();
  constexpr std::string_view prefix = "aten::";
  if (!node.op.starts_with(prefix) || node.effect != Effect::none || node.draw) return nullptr;
  std::string name = node.op.substr(prefix.size());
  const size_t end = std::min(name.find('.'), name.size());
  if (name[end - 1] == '_') name.erase(end - 1, 1);
  const auto found = rules.find(name);
  return found == rules.end() ? nullptr : &found->second;
}

bool Site::given(size_t argument) const {
  const Argument& value = node_.arguments[argument];
  return value.get<std::monostate>() == nullptr && value.get<UndefinedTensor>() == nullptr;
}

std::vector<View> Site::tensors(size_t argument) const {
  return mapped(as<Argument::List>(node_.arguments[argument]), &as<View>);
}

std::vector<int64_t> Site::integers(size_t argument) const {
  return mapped(as<Argument::List>(node_.arguments[argument]), &as<int64_t>);
}

double Site::number(size_t argument) const {
  Argument value = node_.arguments[argument];
  if (const auto* scalar = node_.arguments[argument].get<HostScalar>()) {
    std::visit([&](auto plain) { value = {plain}; }, scalar->value);
  }
  if (const auto* truth = value.get<bool>()) return *truth ? 1 : 0;
  if (const auto* whole = value.get<int64_t>()) {
    constexpr int64_t exact = int64_t{1} << 53;
    need(*whole >= -exact && *whole <= exact);
    return static_cast<double>(*whole);
  }
  return as<double>(value);
}

bool Site::returns(size_t result) const {
  return result < node_.results.size() && node_.results[result] &&
         node_.results[result]->numel() > 0;
}

const View& Site::result(size_t index) const {
  if (index < node_.results.size() && node_.results[index]) return *node_.results[index];
  need(index == 0 && tensor(0).written);
  return tensor(0);
}

std::vector<loops::Loop> Site::finish() const {
  std::vector<loops::Loop> all = mapped(builders_, &Builder::loop);
  for (loops::Loop& loop : all) {
    loop.prune();
    need(is_sound(loop));
  }
  return all;
}

size_t dimension(int64_t given, size_t rank) {
  const int64_t place = given < 0 ? given + static_cast<int64_t>(rank) : given;
  need(place >= 0 && place < static_cast<int64_t>(rank));
  return place;
}

View unsqueezed(View view, size_t place) {
  view.sizes.insert(view.sizes.begin() + static_cast<ptrdiff_t>(place), 1);
  view.strides.insert(view.strides.begin() + static_cast<ptrdiff_t>(place), 0);
  return view;
}

View split(View view, size_t place, int64_t inner) {
  need(inner > 0 && view.sizes[place] % inner == 0);
  view = unsqueezed(view, place);
  view.sizes[place] = view.sizes[place + 1] / inner;
  view.strides[place] = view.strides[place + 1] * inner;
  view.sizes[place + 1] = inner;
  return view;
}

View spread(const View& tensor, const std::vector<int64_t>& sizes,
            const std::vector<bool>& marked) {
  std::vector<int64_t> kept = sizes;
  for (size_t i = 0; i < kept.size(); ++i) {
    if (marked[i]) kept[i] = 1;
  }
  const View counts = contiguous_view(0, tensor.dtype, kept);
  need(counts.numel() == tensor.numel() && counts.numel() > 0);
  const std::optional<View> view = composed(counts, coalesced(tensor));
  need(view && view->sizes == kept);
  return *view;
}

std::vector<bool> only(const View& tensor, int64_t along) {
  std::vector<bool> marked(tensor.sizes.size());
  marked[dimension(along, marked.size())] = true;
  return marked;
}

bool has_rows_along(const View& tensor, const std::vector<bool>& marked) {
  std::vector<int> order = memory_order(tensor);
  std::erase_if(order, [&](int i) { return tensor.sizes[i] == 1; });
  return std::ranges::is_partitioned(order, [&](int i) { return !marked[i]; });
}

Value divided(const Site& site, Value value, double number) {
  return site.on_cpu() ? value / number : value * (1 / number);
}

void fill(Site& site, const View& tensor, double number) {
  need(loops::is_floating(tensor.dtype) || std::isfinite(number));
  if (tensor.dtype == DType::boolean) number = number != 0 ? 1 : 0;
  if (!loops::is_floating(tensor.dtype)) number = std::trunc(number) + 0.0;  // never -0
  Builder& builder = site.add_loop(tensor);
  builder.store(tensor, builder.constant(number, loops::widened(tensor.dtype)));
}

void copy(Site& site, const View& to, const View& from) {
  Builder& builder = site.add_loop(to);
  builder.store(to, builder.load(from));
}

}  // namespace stepgraph::lower
