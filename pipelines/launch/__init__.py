"""The steps of a launch: check, shard, fit, claim the folder, run the rounds and judge them."""
