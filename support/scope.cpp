#include "stepgraph/support/scope.h"

namespace stepgraph {
namespace {

thread_local std::string path;

}  // namespace

Scope::Scope(std::string_view name) : outer_length_(path.size()) {
  if (outer_length_ > 0 && !name.empty()) path += '.';
  path += name;
}

Scope::~Scope() {
  path.erase(outer_length_);
}

const std::string& Scope::current() {
  return path;
}

bool within_scope(std::string_view scope, std::string_view name) {
  return scope.starts_with(name) && (scope.size() == name.size() || scope[name.size()] == '.');
}

}  // namespace stepgraph
