import psutil
import torch

from baton import huge_pages

CPU = torch.device("cpu")


def test_a_dropped_tensor_gives_its_memory_back_and_spares_its_neighbours():
    sizes = 1001, 2**26 + 1, 3
    before, large, after = (huge_pages.empty([n], torch.int16, CPU).fill_(7) for n in sizes)
    tail = large[-5:]
    del large
    assert tail.tolist() == [7] * 5
    resident = psutil.Process().memory_info().rss
    del tail
    assert resident - psutil.Process().memory_info().rss > 2**26
    assert torch.cat([before, after]).tolist() == [7] * 1004
