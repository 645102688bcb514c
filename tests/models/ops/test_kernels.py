from panurge_models.ops.kernels import round_up_size


def test_ten_thousand_lengths_need_few_plans_and_little_padding():
    sizes = {length: round_up_size(length) for length in range(10_000, 20_000)}
    assert len(set(sizes.values())) <= 10
    assert all(length <= size < 1.125 * length for length, size in sizes.items())
