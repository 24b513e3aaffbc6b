#include "stepgraph/collectives/rendezvous/store.h"

#include <csignal>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "stepgraph/collectives/rendezvous/sockets.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/error.h"
#include "stepgraph/torch_compat/shared.h"

namespace stepgraph {
namespace {

constexpr const char* stock_store_name = "The process group's store";

std::string store_name(const std::string& host, int port) {
  return fmt::format("The store at {}:{}", host, port);
}

template <typename Call>
auto translating_errors(const std::string& name, const char* what, const Call& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();  // torch appends a backtrace
    throw CollectiveError(
        fmt::format("{} {} ({}).", name, what, reason.substr(0, reason.find('\n'))));
  }
}

template <typename Call>
auto ask(const std::string& name, const Call& call) {
  return translating_errors(name, "is gone, as rank 0 or the launcher has ended", call);
}

}  // namespace

Store::Store(std::shared_ptr<c10d::Store> store, std::string name, int port)
    : store_(std::move(store)), name_(std::move(name)), port_(port) {}

Store Store::host(const std::string& host, int port) {
  c10d::TCPStoreOptions options{.isServer = true, .waitWorkers = false};
  if (is_loopback(host)) {
    const Listener listener = listen_on_loopback(host, port);
    options.masterListenFd = listener.socket;
    port = listener.port;
  }
  options.port = static_cast<uint16_t>(port);
  const auto start = [&] {
    // The server's thread inherits this mask. Without it, answering a dead rank raises SIGPIPE.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const auto server = std::make_shared<c10d::TCPStore>(host, options);
    return Store(server, store_name(host, server->getPort()), server->getPort());
  };
  return translating_errors(store_name(host, port), "did not start",
                            [&] { return std::async(std::launch::async, start).get(); });
}

Store Store::connect(const std::string& host, int port, std::chrono::milliseconds timeout) {
  // TCPStore's own retries are seconds apart, and run past the deadline.
  const Clock::time_point deadline = Clock::now() + timeout;
  while (!accepts_connections(host, port)) {
    if (Clock::now() >= deadline) {
      throw CollectiveError(
          fmt::format("No store answered at {}:{} within {}, so rank 0 or the launcher never came. "
                      "Check that it runs, and check MASTER_ADDR and MASTER_PORT.",
                      host, port, format_seconds(timeout)));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  const c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(port), .waitWorkers = false, .timeout = timeout};
  const std::string name = store_name(host, port);
  return translating_errors(name, "refused this rank", [&] {
    return Store(std::make_shared<c10d::TCPStore>(host, options), name, port);
  });
}

Store Store::clone(c10d::Store& store) {
  return {as_shared(ask(stock_store_name, [&] { return store.clone(); })), stock_store_name, 0};
}

void Store::set(const std::string& key, std::string_view value) const {
  ask(name_, [&] { store_->set(key, std::vector<uint8_t>(value.begin(), value.end())); });
}

std::string Store::get(const std::string& key) const {
  return ask(name_, [&] { return store_->get_to_str(key); });
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  return ask(name_, [&] { return store_->add(key, amount); });
}

bool Store::has(const std::vector<std::string>& keys) const {
  return ask(name_, [&] { return store_->check(keys); });
}

void Store::erase(const std::string& key) const {
  ask(name_, [&] { store_->deleteKey(key); });
}

int64_t Store::key_count() const {
  return ask(name_, [&] { return store_->getNumKeys(); });
}

}  // namespace stepgraph
