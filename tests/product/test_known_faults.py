"""Faults that users of other trainers have reported, and the tests that keep each out of treadle.

Context parallelism and replicas that join a running job do not exist here. Their faults are held
against the nearest thing that does.
"""

import ast

import pytest

from support.paths import ROOT

FAULTS = {
    # Resuming
    "after a restart, a later epoch is shuffled in another way": [
        "test_resuming_in_the_third_epoch_gives_the_same_rows",
        "test_resuming_in_warmup_plateau_and_decay_is_exact",
    ],
    "resuming on more ranks crashes, and on fewer loses the place in the data": [
        "test_a_run_moves_from_four_ranks_to_two_to_three_to_one",
    ],
    "a checkpoint that is not there is replaced by random weights": [
        "test_a_run_never_falls_back_to_random_weights",
    ],
    "a resumed run takes its decayed rate for the peak": [
        "test_resuming_in_warmup_plateau_and_decay_is_exact",
    ],
    "a checkpoint's rate wins over the one that was asked for": [
        "test_a_cooldown_follows_its_new_curve",
    ],
    "new source weights make a run skip or repeat rows": [
        "test_each_source_goes_on_from_its_own_count_when_weights_change",
        "test_weights_may_change_on_resume",
    ],
    # Checkpoints
    "a kill during a save leaves no sound checkpoint": [
        "test_a_fault_at_any_write_loses_nothing",
        "test_a_rank_killed_during_a_save_is_named",
    ],
    "damaged tensors are loaded without a word": [
        "test_a_damaged_checkpoint_is_named_and_the_one_before_used",
        "test_sharded_low_bit_runs_resume_exactly",
    ],
    "one rank fails to save, and the others wait for ever": [
        "test_one_failing_writer_ends_the_job_and_is_named",
    ],
    "a signal to the launcher ends the job unsaved": ["test_a_signal_saves_and_stops"],
    "a full disk leaves a run that cannot start again": [
        "test_a_fault_at_any_write_loses_nothing",
        "test_a_run_that_cannot_save_takes_no_step",
    ],
    # Numerics and ranks
    "micro-batches give short examples too much weight": [
        "test_gradients_depend_on_neither_micro_batches_nor_packing",
    ],
    "tensor-parallel ranks disagree on the norms' gradients": [
        "test_every_gradient_matches_one_process",
    ],
    "float8 with tensor parallelism scales the norms' gradients wrongly": [
        "test_every_gradient_matches_one_process",
        "test_four_processes_match_one",
    ],
    "a worker that joins during the decay has an old rate": [
        "test_workers_resume_under_another_placement",
    ],
    "ranks with unequal shares of the validation data hang": ["test_a_layout_matches_one_process"],
    "the validation loss is that of one rank": [
        "test_a_layout_matches_one_process",
        "test_both_exports_are_the_model_that_was_validated",
    ],
    "validation rows that do not divide among the ranks are counted twice": [
        "test_a_layout_matches_one_process",
    ],
    "float8 crashes on sizes that are no multiple of 16": [
        "test_awkward_sizes_are_padded",
        "test_a_layout_matches_one_process",
        "test_a_layout_that_does_not_fit_the_devices_is_refused",
    ],
    # Data and configuration
    "with more files than ranks, some are never read": [
        "test_two_ranks_see_every_token_of_seven_files_once_per_epoch",
    ],
    "ids wrap at 16 bits, and offsets at 32": [
        "test_a_large_vocabulary_gets_32_bits_without_being_asked",
        "test_the_tail_of_a_5_gb_file_is_read",
    ],
    "1e-4 is read as text, or a mistyped key is ignored": [
        "test_overrides_beat_the_file_and_exponents_are_numbers",
        "test_overrides_reach_the_campaign_the_grid_and_the_recipe",
        "test_a_bad_recipe_is_refused_with_the_key_and_the_reason",
    ],
    # Chat
    "a prompt starts with two BOS tokens": [
        "test_there_is_one_bos_and_the_prompt_is_what_training_saw",
        "test_a_chat_model_is_asked_as_it_was_trained",
        "test_replies_end_in_transformers_although_padding_is_eos",
    ],
    "the end of an answer is not trained on, so replies go on": [
        "test_replies_end_in_transformers_although_padding_is_eos",
        "test_a_fine_tuned_base_model_answers_and_stops_in_llama_cpp",
    ],
    "packed examples see each other": [
        "test_packed_examples_do_not_see_each_other",
        "test_blocked_attention_is_attention",
    ],
    # Export
    "an export pairs the wrong rotary dimensions": [
        "test_each_family_has_our_logits_after_training_and_export",
        "test_a_trained_few_level_model_has_our_perplexity",
    ],
    "transformers 4 ignores the rotary settings that version 5 reads": [
        "test_rope_settings_are_written_under_the_keys_of_transformers_4",
        "test_transformers_4_has_our_logits_at_long_positions",
        "test_every_shape_has_our_logits_in_transformers_and_reads_back",
    ],
    "an export of tied embeddings holds an untrained head": [
        "test_a_tie_survives_training_resuming_and_export",
    ],
}


@pytest.fixture(scope="module")
def existing():
    modules = (ast.parse(path.read_bytes()) for path in (ROOT / "tests").rglob("test_*.py"))
    return {n.name for module in modules for n in module.body if isinstance(n, ast.FunctionDef)}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faults_tests_exist(existing, fault):
    assert FAULTS[fault]
    assert set(FAULTS[fault]) <= existing
