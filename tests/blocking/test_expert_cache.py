import hwrt
from support.checkpoints import GRANITE, write_checkpoint


def test_load_and_place_take_the_options_of_an_expert_cache(tmp_path):
    folder = write_checkpoint(tmp_path, **GRANITE)
    with hwrt.blocking.Runtime() as rt:
        placement = rt.call(hwrt.llm.place, folder, device="cpu", expert_memory="600 kB")
        assert "600,000 of the" in str(placement)
        model = rt.load(folder, device="cpu", expert_memory="600 kB", expert_policy="lfu")
        model.generate([1, 2, 3], max_tokens=3, ignore_eos=True).result()
        experts = model.activity().experts
        assert (experts.slots, experts.policy, experts.decode.tokens) == (8, "Lfu", 2)
