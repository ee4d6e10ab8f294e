#include <array>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/kernels/cuda/api.h"
#include "core/kernels/cuda/runtime.h"
#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

using detail::gpu::make_stream;
using detail::gpu::UniqueStream;

/// Blocks a stream until `unblock`, or for 10 s if the host synchronizes with the stream first.
class StreamBlocker {
 public:
  explicit StreamBlocker(Stream stream) : stream_(stream) {
    cudaLaunchHostFunc(stream, wait_until_unblocked, this);
  }
  StreamBlocker(const StreamBlocker&) = delete;
  StreamBlocker& operator=(const StreamBlocker&) = delete;
  ~StreamBlocker() { unblock(); }

  /// Returns false if the stream was already unblocked by the timeout.
  bool unblock() {
    const bool was_blocked = !is_unblocked_.exchange(true);
    cudaStreamSynchronize(stream_);
    return was_blocked;
  }

 private:
  static void wait_until_unblocked(void* blocker) {
    std::atomic<bool>& is_unblocked = static_cast<StreamBlocker*>(blocker)->is_unblocked_;
    for (int poll_count = 0; poll_count < 10'000 && !is_unblocked; ++poll_count) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    is_unblocked = true;
  }

  Stream stream_;
  std::atomic<bool> is_unblocked_ = false;
};

/// A CUDA graph of the work that `enqueue_work` enqueues on `stream`.
class CapturedGraph {
 public:
  CapturedGraph(Stream stream, const std::function<void()>& enqueue_work) : stream_(stream) {
    capture(enqueue_work);
  }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;
  ~CapturedGraph() {
    cudaStreamSynchronize(stream_);
    if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
    if (graph_ != nullptr) cudaGraphDestroy(graph_);
  }

  void launch() const {
    ASSERT_NE(executable_, nullptr);
    EXPECT_EQ(cudaGraphLaunch(executable_, stream_), cudaSuccess);
  }

 private:
  // A constructor cannot contain ASSERT_EQ.
  void capture(const std::function<void()>& enqueue_work) {
    cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal);
    enqueue_work();
    ASSERT_EQ(cudaStreamEndCapture(stream_, &graph_), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiateWithFlags(&executable_, graph_, 0), cudaSuccess);
  }

  Stream stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

class CudaStreams : public ClusterTest {
 protected:
  static void copy_on_stream(const Tensor& source, const Tensor& destination, Stream stream) {
    cudaMemcpyAsync(destination.mutable_raw(), source.raw(), destination.bytes(), cudaMemcpyDefault,
                    stream);
  }
};
INSTANTIATE_ON_DEVICES(CudaStreams, kGpuOnly);

TEST_P(CudaStreams, LocalStepIsStreamOrderedAndNeverBlocks) {
  const UniqueStream owned_stream = make_stream();
  Stream stream = owned_stream.get();
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(4));
  const Tensor ids = make_ids({0, 0, 0});
  const Tensor gradients = copy_to_device(Floats{0, 0, 0});
  const Tensor later_ids = make_ids({3, 1, 3});
  const Tensor later_gradients = copy_to_device(Floats{1, 2, 4});
  const auto run_training = [&] {
    const Found found = table.lookup(ids, {.stream = stream});
    cluster.step_async(found, gradients, {.stream = stream});
    table.push(found, gradients, {stream});
    table.push(found, gradients, {stream});
    return cluster.step_async({.stream = stream});
  };
  run_training().wait();  // The first use of a kernel loads it, which may wait.

  StreamBlocker blocker(stream);
  copy_on_stream(later_ids, ids, stream);
  copy_on_stream(later_gradients, gradients, stream);
  run_training();
  EXPECT_TRUE(blocker.unblock());
  EXPECT_EQ(read_all_rows(table), (Floats{0, -6, 0, -15}));
}

TEST_P(CudaStreams, StepHasReadPinnedMemoryWhenItReturns) {
  const auto memory = detail::gpu::allocate_pinned(sizeof(float), get_device());
  auto* gradient = static_cast<float*>(memory.get());
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(1));
  const Found found = table.lookup(make_ids({0}));
  for (int step = 0; step < 100; ++step) {
    *gradient = 1;
    cluster.step_async(found, Tensor(gradient, {1}));
    *gradient = 1000;
  }
  EXPECT_EQ(read_all_rows(table), Floats{-100});
}

TEST_P(CudaStreams, StepDoesNotWaitForUnrelatedStream) {
  Cluster::run_threads(2, {.servers = 1}, [](Cluster& cluster) {
    if (!cluster.is_worker()) return void(cluster.serve());
    const UniqueStream stream = make_stream();
    const UniqueStream other_stream = make_stream();
    const Table table = cluster.table(make_sgd_table_options(4));
    const Tensor ids = make_ids({3, 1, 3});
    const Tensor gradients = copy_to_device(Floats{1, 2, 4});
    const auto run_training = [&] {
      cluster.step(table.lookup(ids, {.stream = stream.get()}), gradients,
                   {.stream = stream.get()});
    };
    for (int step = 0; step < 9; ++step) run_training();
    StreamBlocker blocker(other_stream.get());
    run_training();
    EXPECT_TRUE(blocker.unblock());
    EXPECT_EQ(read_all_rows(table), (Floats{0, -20, 0, -50}));
  });
}

TEST_P(CudaStreams, CallsStayOrderedWhenStreamChanges) {
  run_with_one_worker([](Cluster& cluster) {
    const std::array<UniqueStream, 2> streams{make_stream(), make_stream()};
    const Table table = cluster.table(make_sgd_table_options(1));
    const Tensor ids = make_ids({0});
    const Tensor one = copy_to_device(Floats{1});
    for (std::size_t step = 0; step < 20; ++step) {
      const Found found = table.lookup(ids, {.stream = streams[step % 2].get()});
      table.push(found, one, {streams[step / 2 % 2].get()});
      cluster.step_async({.stream = streams[step / 4 % 2].get()});
    }
    EXPECT_EQ(read_all_rows(table), Floats{-20});
  });
}

// From the second step on, a lookup plans on a second stream.
TEST_P(CudaStreams, ConcurrentPlanReadsIdsBeforeLaterStreamWork) {
  for (const std::int64_t id_count : {3, 5000}) {
    const UniqueStream owned_stream = make_stream();
    Stream stream = owned_stream.get();
    Cluster cluster = Cluster::local();
    const Table table = cluster.table(make_sgd_table_options(4));
    const Tensor ids = make_ids(Ids(id_count, 0));
    const Tensor ones = copy_to_device(Floats(id_count, 1));
    const std::array sources{make_ids(Ids(id_count, 1)), make_ids(Ids(id_count, 3))};
    for (int step = 0; step < 3; ++step) {
      copy_on_stream(sources[0], ids, stream);
      const Found found = table.lookup(ids, {.stream = stream});
      copy_on_stream(sources[1], ids, stream);
      cluster.step_async(found, ones, {.stream = stream});
    }
    EXPECT_EQ(read_all_rows(table), (Floats{0, -3.F * id_count, 0, 0}));
  }
}

TEST_P(CudaStreams, ConcurrentPlanReportsInvalidIdForEachPush) {
  for (const std::int64_t id_count : {3, 5000}) {
    Cluster cluster = Cluster::local();
    TableOptions options = make_sgd_table_options(4);
    options.optimizer = Adam{.lr = 1};
    const Table valid_table = cluster.table(options);
    const Table invalid_table = cluster.table(make_sgd_table_options(4, 1, "bad"));
    const std::vector gradients(2, copy_to_device(Floats(id_count, 1)));
    Ids ids(id_count, 1);
    const Tensor valid_ids = make_ids(ids);
    ids[2] = 4;
    cluster.push(cluster.lookup({{valid_table, valid_ids}, {invalid_table, valid_ids}}), gradients);
    cluster.discard_pushes();

    const Found found = cluster.lookup({{valid_table, valid_ids}, {invalid_table, make_ids(ids)}});
    const auto names_invalid_id = HasSubstr("table 'bad': id 4 at position 2");
    EXPECT_THAT(get_error_message([&] { cluster.step(); }), names_invalid_id);
    EXPECT_THAT(get_error_message([&] { cluster.step(found, gradients); }), names_invalid_id);
    cluster.push(found, gradients);
    EXPECT_THAT(get_error_message([&] { cluster.step(); }), names_invalid_id);
    EXPECT_THAT(read_all_rows(valid_table), testing::Each(0));
    EXPECT_THAT(read_all_rows(invalid_table), testing::Each(0));

    // Only Adam's first step moves a weight by the learning rate.
    cluster.step(valid_table.lookup(valid_ids), gradients[0]);
    EXPECT_TRUE(is_close(read_all_rows(valid_table), {0, -1, 0, 0}));
  }
}

TEST_P(CudaStreams, LookupAndStepAreCapturedInSeparateGraphs) {
  const UniqueStream owned_stream = make_stream();
  Stream stream = owned_stream.get();
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(2));
  const Tensor ids = make_ids(Ids(5000, 1));
  const Tensor ones = copy_to_device(Floats(5000, 1));
  const LookupOptions options{.out = copy_to_device(Floats(5000)), .stream = stream};
  Found found = table.lookup(ids, options);
  const auto step = [&] { cluster.step_async(found, ones, {.stream = stream}); };
  step();
  CapturedGraph(stream, [&] { found = table.lookup(ids, options); }).launch();
  CapturedGraph(stream, step).launch();
  found = table.lookup(ids, options);  // Its plan may still be running when the capture begins.
  CapturedGraph(stream, step).launch();
  EXPECT_EQ(read_all_rows(table), (Floats{0, -15'000}));
}

TEST_P(CudaStreams, StepsAreCapturedOnParallelGraphBranches) {
  const std::array streams{make_stream(), make_stream()};
  Cluster cluster = Cluster::local();
  const std::array tables{cluster.table(make_sgd_table_options(2, 1, "a")),
                          cluster.table(make_sgd_table_options(2, 1, "b"))};
  const std::array id_tensors{make_ids(Ids(5000, 0)), make_ids(Ids(5000, 1))};
  const Tensor ones = copy_to_device(Floats(5000, 1));
  const auto step_both_tables = [&] {
    for (const int index : {0, 1}) {
      Stream stream = streams[index].get();
      cluster.step_async(tables[index].lookup(id_tensors[index], {.stream = stream}), ones,
                         {.stream = stream});
    }
  };
  step_both_tables();
  cudaDeviceSynchronize();

  const detail::gpu::Event event = detail::gpu::make_event();
  CapturedGraph(streams[0].get(), [&] {
    detail::gpu::order_streams(streams[0].get(), streams[1].get(), event);
    step_both_tables();
    detail::gpu::order_streams(streams[1].get(), streams[0].get(), event);
  }).launch();
  EXPECT_EQ(read_all_rows(tables[0]), (Floats{-10'000, 0}));
  EXPECT_EQ(read_all_rows(tables[1]), (Floats{0, -10'000}));
}

TEST_P(CudaStreams, GraphReplayCountsStepsAndReadsNewIdsAndLearningRates) {
  const auto run_training = [](bool use_graph) {
    const UniqueStream owned_stream = make_stream();
    Stream stream = owned_stream.get();
    Cluster cluster = Cluster::local();
    const Table table = cluster.table(
        {.name = "items", .rows = 50, .dim = 8, .optimizer = Adam{}, .device = get_device()});
    const Tensor ids = make_ids(Ids(300, 0));
    const Tensor out = Tensor::empty({300, 8}, DType::float32, get_device());
    const auto step = [&] {
      cluster.step_async(table.lookup(ids, {.out = out, .stream = stream}), out,
                         {.stream = stream});
    };
    step();
    const CapturedGraph graph(stream, step);

    // A replay must not write to memory that was allocated after the capture.
    const Found retained = table.lookup(ids.slice(0, 75), {.stream = stream});
    const Floats retained_rows = retained.values().to_vector<float>(stream);
    Random random(1);
    for (int round = 1; round <= 5; ++round) {
      ids.copy_from(random.draw_skewed_ids(300, 50), stream);
      table.set_learning_rate(0.01 * round, {stream});
      if (use_graph) {
        graph.launch();
      } else {
        step();
      }
    }
    EXPECT_EQ(retained.values().to_vector<float>(stream), retained_rows);
    return to_bits(read_all_rows(table));
  };
  EXPECT_EQ(run_training(true), run_training(false));
}

}  // namespace
}  // namespace gradshard
