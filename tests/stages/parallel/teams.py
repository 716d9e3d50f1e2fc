from benchmarks.harness.teams import together


def workers(stage, folder, count, **options):
    return together([stage(folder, **options) for _ in range(count)])
