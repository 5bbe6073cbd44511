"""Running a stage to its end, in this process or on Ray."""

from hsdump.common.tasks import run_to_end
from hsdump.engines.vllm.nodes import Node
from hsdump.jobs.launchers import ray
from hsdump.jobs.launchers.options import LauncherOptions
from hsdump.jobs.stage import Stage, Worker


def launch(stage: Stage, options: LauncherOptions | None = None, node: Node | None = None) -> bool:
    """Do the stage's units, and return whether a signal stopped that."""

    async def work_here() -> bool:
        async with Worker(stage, node) as worker:
            return await worker.run(stage.units)

    with stage.salvaging():
        if options and options.launcher == "ray":
            stage.was_stopped = bool(stage.units) and ray.run_on_actors(stage, options.ray_address)
        else:
            stage.was_stopped = run_to_end(work_here())
    return stage.was_stopped
