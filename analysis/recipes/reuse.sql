-- Ideal, attainable and actual reuse in tokens, and why the rest was missed.
SELECT level, engine,
       sum(prompt_tokens) AS prompt, sum(ideal_tokens) AS ideal,
       sum(attainable_tokens) AS attainable, sum(cached_tokens) AS actual,
       sum(missed_rounding) AS rounding, sum(missed_in_flight) AS in_flight, sum(missed_evicted) AS evicted,
       sum(missed_other_slot) AS other_slot, sum(missed_unexplained) AS unexplained,
       sum(missed_no_checkpoint) AS no_checkpoint
FROM 'reuse.parquet'
GROUP BY ALL
ORDER BY level, engine;
