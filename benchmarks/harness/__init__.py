"""What benchmarks and tests share: servers, services, clusters, faults and models."""
