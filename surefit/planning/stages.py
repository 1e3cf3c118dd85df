"""Which layers each pipeline stage gets, from the shapes alone."""

from itertools import accumulate, pairwise, product

from surefit.architectures.parts import blocks_of
from surefit.job import Job


def stage_layers(job: Job, stages: int) -> list[range]:
    """Balance both work and parameters. The embedding costs only memory; the head costs work as well."""
    model, layers = job.skeleton, job.sizes.num_hidden_layers
    if stages == 1:
        return [range(layers)]
    block = sum(parameter.numel() for parameter in blocks_of(model).parameters()) / layers
    head = model.get_output_embeddings().weight.numel() / block
    embedding = sum(parameter.numel() for parameter in model.base_model.parameters()) / block - layers
    head_work = head * job.train.share_of_targets  # it sees targets only

    def cost(counts: list[int]) -> tuple[float, int]:
        work = max(*counts, counts[-1] + head_work) / (layers + head_work)
        memory = max(*counts, counts[0] + embedding, counts[-1] + head) / (layers + embedding + head)
        return work + memory, counts[0]  # on a tie, spare the first stage: it holds the most activations

    candidates = []
    for first, last in product(range(1, layers), repeat=2):
        rest, middle = layers - first - last, stages - 2
        if rest >= middle and (middle or not rest):
            candidates.append([first, *((rest + index) // middle for index in range(middle)), last])
    return [range(start, end) for start, end in pairwise(accumulate(min(candidates, key=cost), initial=0))]
