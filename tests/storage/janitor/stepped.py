from agent.storage.janitor.janitor import Janitor


class SteppedJanitor(Janitor):
    """It works only when a test tells it to."""

    async def drain(self):
        """Do all that can be done now, one thing after another."""
        await self._clear_up()
        await self._retire_strays()
        await self._remove_retired()
        while await self._folding.fold_one():
            await self._remove_retired()
        await self._remove_retired()
        await self._folding.direct_owners()
