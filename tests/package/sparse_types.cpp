#include <gradshard/selected_rows.h>

#include <vector>

int main() {
  const std::vector<int> rows{4, 4};
  const std::vector<float> values{1, 2};
  const auto merged = gradshard::SelectedRows(rows, {values, {2, 1}}, 5).merge();
  return merged.values().to_vector<float>() == std::vector<float>{3} ? 0 : 1;
}
