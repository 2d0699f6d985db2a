"""Any workload, for property tests."""

from hypothesis import strategies as st

from preflight.facts.training import Fsdp
from tests.support.workloads import model_of, workload, zero

JOBS = st.builds(
    lambda model, strategy, **settings: workload(model_of(model, stored_dtype="bf16"), **strategy, **settings),
    st.sampled_from(["llama-2-7b", "qwen2.5-0.5b", "mixtral-8x7b", "gpt2"]),
    st.sampled_from(
        [{}, {"strategy": "fsdp"}, {"strategy": "fsdp", "fsdp": Fsdp(version=2)}, zero(1), zero(2), zero(3)]
    ),
    ranks=st.sampled_from([1, 2, 8]),
    tuning=st.sampled_from(["full", "lora", "qlora"]),
    offload=st.sampled_from(["none", "none", "all"]),
    weights_dtype=st.sampled_from([None, "bf16", "fp32"]),
    transformers=st.sampled_from([None, (4, 28, 1), (4, 46, 3)]),
    micro_batch=st.sampled_from([1, 6, 32]),
    gradient_checkpointing=st.booleans(),
    packed=st.booleans(),
)
