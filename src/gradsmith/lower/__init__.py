"""From a graph to kernels: layouts, fusion, kernel families, order and the memory plan."""
