"""Choose the layers of each pipeline stage, from the shapes of the weights alone."""

from itertools import accumulate, pairwise, product

from surefit.architectures.parts import blocks_of
from surefit.job import Job


def stage_layers(job: Job, stages: int) -> list[range]:
    """Balance both work and parameters. The embedding costs only memory; the head costs work as well."""
    model = job.skeleton
    layers = job.sizes.num_hidden_layers
    if stages == 1:
        return [range(layers)]
    block = sum(parameter.numel() for parameter in blocks_of(model).parameters()) / layers
    # The head and the embedding are measured in blocks.
    head = model.get_output_embeddings().weight.numel() / block
    embedding = sum(parameter.numel() for parameter in model.base_model.parameters()) / block - layers
    head_work = head * job.train.share_of_targets  # the head runs only on target tokens

    def cost(counts: list[int]) -> tuple[float, int]:
        work = max(*counts, counts[-1] + head_work) / (layers + head_work)
        memory = max(*counts, counts[0] + embedding, counts[-1] + head) / (layers + embedding + head)
        return work + memory, counts[0]  # on a tie, spare the first stage: it holds the most activations

    candidates = []
    for first, last in product(range(1, layers), repeat=2):
        rest = layers - first - last
        middle_stages = stages - 2
        if rest >= middle_stages and (middle_stages or not rest):
            evenly_divided = [(rest + index) // middle_stages for index in range(middle_stages)]
            candidates.append([first, *evenly_divided, last])
    best = min(candidates, key=cost)
    return [range(start, end) for start, end in pairwise(accumulate(best, initial=0))]
