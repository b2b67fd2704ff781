"""Refusing a recipe whose settings contradict each other in training, or would silently do nothing."""

from agentrl.errors import ConfigError, import_extra
from agentrl.recipe import Recipe
from agentrl.trainers.algorithm import Algorithm, algorithm_named
from agentrl.trainers.config import ALGORITHMS, AlgorithmConfig, TeacherConfig
from agentrl.trainers.overlap import overlap_obstacle


def check_trainable(recipe: Recipe) -> None:
    if recipe.endpoint:
        raise ConfigError(
            "an endpoint gives no exact tokens, so only rollout and eval take one. To learn from its episodes, "
            "store them with `rollout --out DIR`, then train a model of your own with `--algorithm sft --data DIR`"
        )
    algorithm = algorithm_named(recipe.algorithm)
    _refuse_unread_settings(recipe, algorithm)
    _refuse_contradictions(recipe, algorithm)
    _refuse_unused_functions(recipe, algorithm)
    if recipe.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if recipe.wandb:
        import_extra("wandb", "wandb")


def _refuse_unread_settings(recipe: Recipe, algorithm: type[Algorithm]) -> None:
    for part in AlgorithmConfig.__bases__:
        if part not in algorithm.reads and (names := recipe.changed(part)):
            readers = [name for name in ALGORITHMS if part in algorithm_named(name).reads]
            raise ConfigError(f"{names[0]} has no effect in {recipe.algorithm}, only in {', '.join(readers)}")
    changed = recipe.changed(Recipe)
    for spec in recipe.declared():
        if spec.name in changed and (needed := spec.metadata["needs"]) and not vars(recipe)[needed]:
            raise ConfigError(f"{spec.name} has no effect without {needed}")
    for name in ("data_coef", "data_per_step"):
        if name in changed and algorithm.samples and recipe.data is None:
            raise ConfigError(f"{name} has no effect without data")


def _refuse_contradictions(recipe: Recipe, algorithm: type[Algorithm]) -> None:
    if algorithm.samples and recipe.episode_sampling().is_greedy:
        raise ConfigError(
            "training needs a temperature above 0, and a top_p and top_k that leave more than one token: "
            "greedy samples leave nothing to learn from"
        )
    if algorithm.compares_episodes and recipe.group_size < 2:
        raise ConfigError(f"{recipe.algorithm} compares episodes of one task, so group_size must be at least 2")
    if recipe.max_task_rest and recipe.group_size < 2:
        raise ConfigError("max_task_rest compares episodes of one task, so group_size must be at least 2")
    if recipe.branches >= recipe.group_size:
        raise ConfigError("branches go on from the other episodes, so they must be fewer than group_size")
    batch = "groups_per_step" if algorithm.samples else "data_per_step"
    if recipe.updates_per_step > vars(recipe)[batch]:
        raise ConfigError(f"updates_per_step cannot exceed {batch}")
    if recipe.overlap and (obstacle := overlap_obstacle(recipe, algorithm, own_backend=bool(recipe.backend))):
        raise ConfigError(f"overlap cannot be used: {obstacle}")
    if TeacherConfig in algorithm.reads and not recipe.teacher:
        raise ConfigError(f"{recipe.algorithm} needs a teacher")
    if recipe.eval_samples > 1 and recipe.eval_temperature == 0:
        raise ConfigError("greedy samples are all alike: eval_samples needs an eval_temperature above 0")
    if recipe.schedule == "cosine" and recipe.warmup_steps >= recipe.steps:
        raise ConfigError("cosine decay needs more steps than warmup_steps")
    for name in ("ranks",) if recipe.ranks else recipe.splits():
        if recipe.backend:
            raise ConfigError(f"{name} runs the built-in backend, so the recipe cannot have its own")


def _refuse_unused_functions(recipe: Recipe, algorithm: type[Algorithm]) -> None:
    imitates = not algorithm.samples or recipe.data is not None or recipe.eval_data is not None
    functions = [
        ("advantage", algorithm.compares_episodes, f"in {recipe.algorithm}"),
        ("loss", algorithm.samples, f"in {recipe.algorithm}"),
        ("keep_group", algorithm.learns_from_rewards, f"in {recipe.algorithm}"),
        ("keep_episode", imitates, "without data"),
        ("replay_sampler", recipe.replay_steps > 0, "without replay_steps"),
        ("backend", True, ""),
        ("on_metrics", True, ""),
    ]
    for name, is_used, where in functions:
        given = vars(recipe)[name]
        if given is not None and not callable(given):
            raise ConfigError(f"{name} must be a function, not {given!r:.80}")
        if given is not None and not is_used:
            raise ConfigError(f"{name} has no effect {where}")
