from prefetch import PrefetchLoader

BATCH_BYTES = 4 * 3 * 64 * 64


def shared(source, device="cpu", **options):
    return PrefetchLoader(source, device, shared_buffers=True, **options)


def had_room(loader):
    return "no room" not in loader.stats.paths["shared_buffers"]
