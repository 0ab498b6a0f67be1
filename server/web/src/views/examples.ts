// The SQL console's example queries, by title.
export const EXAMPLES: Record<string, string> = {
  'Largest weights': `SELECT n.id, t.name, t.dtype, t.shape, t.bytes
FROM nodes n JOIN tensors t ON t.graph = n.graph AND t.node = n.id
WHERE n.graph = :graph AND n.op = 'Const'
ORDER BY t.bytes DESC LIMIT 20`,

  'Operators by count': `SELECT op, count(*) AS nodes, min(id) AS first_node
FROM nodes WHERE graph = :graph
GROUP BY op ORDER BY nodes DESC`,

  'Most-read tensors': `SELECT e.src, t.name, count(*) AS readers
FROM edges e JOIN tensors t ON t.graph = e.graph AND t.node = e.src AND t.port = e.src_port
WHERE e.graph = :graph
GROUP BY e.src, e.src_port ORDER BY readers DESC LIMIT 20`,

  'What each rule did': `SELECT version, pass, rule, change, count(*) AS nodes, min(node) AS first_node
FROM changes WHERE graph = :graph AND version > 1
GROUP BY version, rule, change ORDER BY version, nodes DESC`,

  'Where nodes came from': `SELECT o.version, o.node, n.name, n.op, o.from_node
FROM origins o JOIN nodes_at n ON n.graph = o.graph AND n.version = o.version AND n.id = o.node
WHERE o.graph = :graph LIMIT 100`,

  'Control flow in all graphs': `SELECT graph, id, name, op FROM nodes
WHERE op IN ('If', 'Loop', 'Scan') LIMIT 100`,

  'Failed runs': `SELECT graph, actor, created_at, error FROM runs
WHERE status = 'failed' ORDER BY id DESC LIMIT 20`,
};
