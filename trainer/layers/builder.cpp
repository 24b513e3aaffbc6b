#include "stepgraph/trainer/layers/builder.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/names.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"

namespace stepgraph::layers {
namespace {

constexpr std::string_view backward_suffix = ".backward";
constexpr std::string_view bucket_prefix = "bucket.";

std::string outer_path(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

std::optional<size_t> find_input(const BatchLayout& layout, const std::string& name) {
  const auto exact = std::ranges::find(layout.inputs, name, &Field::name);
  if (exact != layout.inputs.end()) return exact - layout.inputs.begin();
  return match_names({name}, input_names(layout))[0];
}

Place place_inside(const Place& outer, const Site& site, int* next_index) {
  Place place = outer;
  place.path = site.path;
  place.node = site.node;
  if (!site.name.empty()) place.next_index = next_index;
  return place;
}

}  // namespace

ModelSummary Builder::build() {
  summary_.streams = file_.streams;
  network_.kept_values = static_cast<int>(layout_.inputs.size());
  for (const Field& field : layout_.inputs) {
    const auto place = static_cast<uint32_t>(inputs_.size());
    inputs_.push_back({.shape = field.shape, .classes = field.classes, .checksum = place});
  }
  int next_index = 0;
  network_.body = build_list({.next_index = &next_index}, file_.model, inputs_);

  const TensorTypes& outputs = network_.body.outputs;
  if (outputs.size() != 1) {
    throw InputError(file_.model.items.back().where,
                     fmt::format("the model ends in {} tensors. Join them into one, as with "
                                 "`concat`.",
                                 outputs.size()));
  }
  summary_.outline.push_back({"", "no further layer", ~outputs[0].checksum});
  loss_node_ = order_.add_layer("loss", -1);
  order_.add_flow(outputs[0].producer, loss_node_);
  resolve_orders();

  summary_.layers = std::ssize(network_.sites);
  summary_.parameters = network_.weights.parameters();
  summary_.trainable = network_.weights.trainable();
  summary_.output_shape = outputs[0].shape;
  for (const Weight& weight : network_.weights.all())
    summary_.weights.push_back({weight.name, weight.shape, weight.owner().name});
  return std::move(summary_);
}

Layer Builder::build_list(const Place& place, const Value& list, TensorTypes inputs) {
  std::vector<const Site*> sites;
  sites.reserve(list.items.size());
  for (const Value& options : list.items) {
    sites.push_back(&build_layer(place, options, std::move(inputs)));
    inputs = sites.back()->outputs;
  }
  return in_sequence(sites, network_.weights, file_.collectives.bucket_bytes());
}

Layer Builder::build_group(const Place& place, const std::string& name, const Value& list,
                           const TensorTypes& inputs) {
  Site& site = open_site(place, name, list.where);
  int next_index = 0;
  const Layer layer = build_list(place_inside(place, site, &next_index), list, inputs);
  close_site(site, layer, layer.outputs, list.where);
  return in_sequence({&site}, network_.weights, file_.collectives.bucket_bytes());
}

void Builder::count_links(size_t links, const Location& where) {
  links_ += static_cast<int64_t>(links);
  if (links_ > limits::links) {
    throw InputError(where, fmt::format("here the layers pass the limit of {} inputs, weights and "
                                        "orders in all. Make the model smaller.",
                                        limits::links));
  }
}

Site& Builder::open_site(const Place& outer, const std::string& name, const Location& where) {
  if (std::ssize(network_.sites) == limits::layers) {
    throw InputError(where, fmt::format("here the model passes the limit of {} layers, with "
                                        "`repeat` written out. Use fewer.",
                                        limits::layers));
  }
  Site& site = network_.sites.emplace_back(Site{name, join_path(outer.path, name)});
  site.first_weight = network_.weights.all().size();
  site.node = order_.add_layer(name.empty() ? "" : site.path, outer.node);
  if (!name.empty() && !by_path_.emplace(site.path, &site).second) {
    throw InputError(where, fmt::format("two layers are called \"{}\". Give one of them another "
                                        "`name`, or a list of its own.",
                                        site.path));
  }
  return site;
}

void Builder::close_site(Site& site, Layer layer, const TensorTypes& consumed,
                         const Location& where) {
  count_links(consumed.size(), where);
  for (const TensorType& input : consumed) order_.add_flow(input.producer, site.node);
  const bool trainable = site.trains || std::ranges::any_of(consumed, &TensorType::trainable);
  for (TensorType& output : layer.outputs) {
    output.producer = site.node;
    output.trainable = trainable;
    if (count_elements(output.shape, file_.data.batch) > limits::tensor_elements ||
        std::ssize(output.shape) > limits::dimensions) {
      throw InputError(where, fmt::format("this gives {} for {} rows, past the limit of {} numbers "
                                          "in a tensor or {} dimensions in a row. Make it smaller.",
                                          describe(output.shape), file_.data.batch,
                                          limits::tensor_elements, limits::dimensions));
    }
  }
  site.end_of_weights = network_.weights.all().size();
  site.has_own_weights = layer.initialise != nullptr;
  site.outputs = std::move(layer.outputs);
  site.forward = std::move(layer.forward);
  network_.weights.end_layer(std::move(layer.initialise));
}

std::string Builder::name_of(const Place& outer, const Value& options) const {
  if (const Value* is_inline = options.find("inline"); is_inline != nullptr && is_inline->flag) {
    for (const char* key : {"name", "stream", "after"}) {
      if (const Value* given = options.find(key)) {
        throw InputError(given->where,
                         "an inline list has no name for this to go by. Move it to "
                         "a layer inside, or remove `inline`.");
      }
    }
    return "";
  }
  const int index = (*outer.next_index)++;
  const Value* name = options.find("name");
  if (name == nullptr) return std::to_string(index);
  const bool is_field = std::ranges::count(layout_.inputs, name->text, &Field::name) > 0;
  const bool taken_at_top = is_field || name->text == "loss" || name->text == "bucket";
  if (name->text == "backward" || (outer.path.empty() && taken_at_top)) {
    throw InputError(name->where, fmt::format("\"{}\" already means something in `from` or "
                                              "`after`. Choose another name.",
                                              name->text));
  }
  return name->text;
}

Site& Builder::build_layer(const Place& outer, const Value& options, TensorTypes inputs) {
  Site& site = open_site(outer, name_of(outer, options), options.where_of("name"));
  if (const Value* from = options.find("from")) inputs = resolve_from(outer.path, *from, site);
  note_streams(outer.path, options, site);

  int next_index = 0;
  Place place = place_inside(outer, site, &next_index);
  if (const Value* frozen = options.find("frozen")) place.frozen = frozen->flag;
  if (const Value* weight = options["init"].find("weight")) place.weight_initialiser = weight;
  if (const Value* bias = options["init"].find("bias")) place.bias_initialiser = bias;

  Context context(*this, place, options, std::move(inputs));
  Layer layer = build_functions().at(options.text)(context);
  const bool has_weights = network_.weights.all().size() > site.first_weight;
  for (const char* key : {"frozen", "init"}) {
    if (!has_weights && options.find(key) != nullptr) {
      context.fail("this layer has no parameters. Remove the key.", key);
    }
  }
  site.trains = context.trains();
  summary_.kinds[site.path] = options.text;
  add_to_outline(context, site.path, has_weights, layer.outputs, summary_.outline);
  close_site(site, std::move(layer), context.consumed(), options.where);
  return site;
}

Site* Builder::find_site(std::string list_path, const std::string& name, bool built_only) const {
  for (;; list_path = outer_path(list_path)) {
    const auto found = by_path_.find(join_path(list_path, name));
    if (found != by_path_.end() && !(built_only && found->second->outputs.empty())) {
      return found->second;
    }
    if (list_path.empty()) return nullptr;
  }
}

std::vector<std::string> Builder::visible_names(const std::string& list_path,
                                                bool built_only) const {
  std::vector<std::string> names;
  for (const Site& site : network_.sites) {
    if (site.name.empty() || parse_index(site.name) || (built_only && site.outputs.empty()))
      continue;
    const std::string outer = outer_path(site.path);
    names.push_back(within_scope(list_path, outer) ? site.name : site.path);
  }
  return names;
}

TensorTypes Builder::resolve_from(const std::string& list_path, const Value& names, Site& site) {
  TensorTypes inputs;
  for (const Value& name : names.items) {
    if (Site* source = find_site(list_path, name.text, true)) {
      count_links(source->outputs.size(), name.where);
      if (source->kept_at < 0) source->kept_at = network_.kept_values++;
      site.sources.push_back(source->kept_at);
      inputs.insert(inputs.end(), source->outputs.begin(), source->outputs.end());
      continue;
    }
    const std::optional<size_t> field = find_input(layout_, name.text);
    if (!field) {
      std::vector<std::string> choices = visible_names(list_path, true);
      for (const Field& input : layout_.inputs) choices.push_back(input.name);
      throw InputError(name.where, fmt::format("no earlier layer and no input is called \"{}\". {}",
                                               name.text, suggest(name.text, choices)));
    }
    count_links(1, name.where);
    site.sources.push_back(static_cast<int>(*field));
    inputs.push_back(inputs_[*field]);
  }
  return inputs;
}

const Weight& Builder::tied_weight(const std::string& path, const Value& name) const {
  const Site* site = find_site(outer_path(path), name.text, true);
  if (site == nullptr) {
    throw InputError(name.where,
                     fmt::format("no earlier layer is called \"{}\". {}", name.text,
                                 suggest(name.text, visible_names(outer_path(path), true))));
  }
  const Weight* weight = network_.weights.find(site->path + ".weight");
  if (weight == nullptr || weight->shape.size() != 2) {
    throw InputError(name.where, fmt::format("\"{}\" has no weight matrix to share. Name a linear "
                                             "layer or an embedding.",
                                             name.text));
  }
  return weight->owner();
}

void Builder::note_streams(const std::string& list_path, const Value& options, const Site& site) {
  if (const Value* stream = options.find("stream")) {
    std::vector<std::string> names{std::string(main_stream_name), std::string(comm_stream_name)};
    for (const NamedStream& named : file_.streams.streams) names.push_back(named.name);
    if (std::ranges::find(names, stream->text) == names.end()) {
      throw InputError(stream->where, fmt::format("`streams.named` has no stream \"{}\". {}",
                                                  stream->text, suggest(stream->text, names)));
    }
    summary_.streams.placements.push_back({site.path, stream->text, stream->where});
  }
  count_links(options["after"].items.size(), options.where_of("after"));
  for (const Value& earlier : options["after"].items)
    pending_.push_back({&site, list_path, &earlier});
}

Builder::Target Builder::resolve_order(const std::string& list_path, const std::string& name,
                                       const Location& where) {
  const bool backward = name.ends_with(backward_suffix);
  const std::string layer = name.substr(0, name.size() - (backward ? backward_suffix.size() : 0));
  const std::optional<int64_t> bucket = name.starts_with(bucket_prefix)
                                            ? parse_index(name.substr(bucket_prefix.size()))
                                            : std::nullopt;
  if (((backward || bucket) && !file_.optimizer) || (layer == "loss" && !file_.loss)) {
    throw InputError(where, fmt::format("this step has no \"{}\". Add a loss and an optimizer, or "
                                        "remove this order.",
                                        name));
  }
  if (bucket) return {order_.bucket(*bucket, loss_node_), fmt::format("bucket.{}", *bucket)};
  if (const Site* site = find_site(list_path, layer, false)) {
    return {{site->node, backward}, site->path + std::string(backward ? backward_suffix : "")};
  }
  if (layer == "loss") return {{loss_node_, backward}, name};
  std::vector<std::string> choices = visible_names(list_path, false);
  choices.insert(choices.end(), {"loss", "bucket.0"});
  throw InputError(where,
                   fmt::format("no layer is called \"{}\". {}", layer, suggest(layer, choices)));
}

void Builder::resolve_orders() {
  std::vector<Ordering> orderings;
  const auto add = [&](const Target& later, const Target& earlier, const Location& where) {
    order_.add_order(later.part, earlier.part, where);
    orderings.push_back({later.path, earlier.path, where});
  };
  for (const auto& [later, earlier, where] : file_.streams.orderings) {
    const Target first = resolve_order("", later, where);
    add(first, resolve_order("", earlier, where), where);
  }
  for (const auto& [later, list_path, earlier] : pending_) {
    add({{later->node}, later->path}, resolve_order(list_path, earlier->text, earlier->where),
        earlier->where);
  }
  order_.check();
  summary_.streams.orderings = std::move(orderings);
}

}  // namespace stepgraph::layers
