from prefetch.buffers import BufferPool


def test_a_block_is_lent_again_only_after_its_last_view_has_died():
    pool = BufferPool(limit=2)
    view = pool.take(100)[10:20].detach()
    address = view.data_ptr() - 10
    assert pool.reuse(100) is None
    del view
    assert pool.reuse(129) is None
    assert pool.reuse(128).data_ptr() == address


def test_no_more_than_the_limit_is_kept():
    pool = BufferPool(limit=2)
    loans = [pool.take(64).fill_(number) for number in range(5)]
    assert [loan.max().item() for loan in loans] == list(range(5))
    del loans
    again = [pool.reuse(64) for _ in range(3)]
    assert [loan is not None for loan in again] == [True, True, False]


def test_a_larger_block_replaces_an_outgrown_one():
    pool = BufferPool(limit=4)
    pool.take(64)
    large = pool.take(1000)
    assert large.numel() == 1000 and pool.reuse(64) is None
