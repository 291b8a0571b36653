"""What several flags mean together. Each rule reads and changes the draft."""

from launcher.migrate.rules import data, layout, model, training

# In order: a rule may read what an earlier one set.
RULES = (
    model.fill_weights,
    model.fill_shape,
    model.fill_positions,
    model.fill_experts,
    model.check_spec,
    data.fill_finetune,
    data.fill_preference,
    data.fill_sources,
    data.fill_columns,
    data.fill_tokenizer,
    data.check_prompt_type,
    layout.fill_nodes,
    layout.fill_stages,
    training.fill_batch,
    training.fill_optimizer,
    training.fill_schedule,
    training.fill_embedding_rate,
    training.fill_precision_and_memory,
    training.fill_logging,
)
