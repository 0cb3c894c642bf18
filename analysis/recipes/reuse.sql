-- Ideal, attainable and actual reuse in tokens, and why the rest was missed.
SELECT level, engine,
       sum(prompt_tokens) AS prompt, sum(ideal_tokens) AS ideal,
       sum(attainable_tokens) AS attainable, sum(cached_tokens) AS actual,
       sum(COLUMNS('missed_(.*)')) AS "\1"
FROM 'reuse.parquet'
GROUP BY ALL
ORDER BY level, engine;
