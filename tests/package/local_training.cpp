#include <gradshard/gradshard.h>

#include <vector>

int main() {
  namespace gs = gradshard;
  auto cluster = gs::Cluster::local();
  const auto table = cluster.table(
      {.name = "items", .rows = 5, .dim = 1, .optimizer = gs::Sgd{1}, .init = gs::Zeros{}});
  const std::vector<int> ids{4};
  cluster.step(table.lookup(ids), std::vector<float>{2});
  return table.lookup(ids).values().to_vector<float>() == std::vector<float>{-2} ? 0 : 1;
}
