"""What an administrator does to pools, all at once."""

from simulator.faults.schedule import pools_matching
from simulator.faults.stage import Condition, Incident, Stage


async def reassign(stage: Stage, incident: Incident) -> list[Condition]:
    entry, rng, administrator = incident.entry, incident.rng, stage.administrator
    sources, targets = pools_matching(stage.plan, entry.pool), pools_matching(stage.plan, entry.to)
    source = rng.choice([name for name in sources if targets != [name]])
    target = rng.choice([name for name in targets if name != source])
    if not (members := administrator.members(source)):
        incident.add_detail(f"{source} had no GPU to move")
        return []
    incident.result.target = f"{source} to {target}"
    slots = sorted(rng.sample(members, min(entry.gpus or len(members), len(members))))
    nodes = list(dict.fromkeys(node for node, _ in slots))

    async def move(to: str) -> list[Condition]:
        refused = await administrator.assign(dict.fromkeys(slots, administrator.pools[to]))
        incident.add_detail(f"{len(slots) - refused.total():,} GPUs given to {to}")
        for cause, count in refused.most_common(1):
            incident.add_detail(f"{count:,} refused: {cause}")
        return [*stage.nodes_right(nodes), stage.pools_right((source, target))]

    conditions = await move(target)
    if entry.lasts is not None:
        await stage.endure(incident, conditions, "moved")
        incident.end()
        conditions = await move(source)
    return conditions


async def pool_churn(stage: Stage, incident: Incident) -> list[Condition]:
    name = incident.result.target = incident.rng.choice(pools_matching(stage.plan, incident.entry.pool))
    await stage.administrator.churn(name, incident.entry.lasts or 0)
    incident.end()
    nodes = dict.fromkeys(node for node, _ in stage.administrator.members(name))
    return [*stage.nodes_right(nodes), stage.pools_right([name])]
