from dispatch.cluster.sizing import Size, shared_size


def test_a_shared_pool_has_the_largest_minimum_and_maximum_that_its_models_ask_for():
    assert shared_size([Size(2, 2), Size(0, 8)], only_model=False) == Size(2, 8)


def test_a_pool_that_nobody_sizes_has_one_worker_which_gives_way_only_to_other_models():
    assert shared_size([], only_model=True) == Size(1, 1)
    assert shared_size([], only_model=False) == Size(0, 1, lingers=True)
