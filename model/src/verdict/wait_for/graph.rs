//! A graph whose nodes wait for all, or for any one, of their successors.

pub(super) type Node = usize;

#[derive(Default)]
pub(super) struct Graph {
    /// How many of each node's successors must be released before it is.
    needs: Vec<usize>,
    /// Where each node's successors are in `edges`.
    spans: Vec<(usize, usize)>,
    edges: Vec<Node>,
}

impl Graph {
    /// Adds a node that is released from the start, or never.
    pub fn leaf(&mut self, is_free: bool) -> Node {
        self.needs.push(usize::from(!is_free));
        self.spans.push((0, 0));
        self.needs.len() - 1
    }

    /// Adds a node that waits for `successors`.
    pub fn gate(&mut self, successors: &[Node], needs_all: bool) -> Node {
        if let [only] = successors {
            return *only;
        }
        let node = self.leaf(false);
        self.connect(node, successors, needs_all);
        node
    }

    /// Makes a leaf wait for `successors`.
    pub fn connect(&mut self, node: Node, successors: &[Node], needs_all: bool) {
        self.needs[node] = if needs_all { successors.len() } else { 1 };
        self.spans[node] = (self.edges.len(), self.edges.len() + successors.len());
        self.edges.extend_from_slice(successors);
    }

    fn successors(&self, node: Node) -> &[Node] {
        &self.edges[self.spans[node].0..self.spans[node].1]
    }

    /// Whether each node can ever be released.
    pub fn released(&self) -> Vec<bool> {
        let nodes = 0..self.needs.len();
        let mut waiters = vec![Vec::new(); nodes.len()];
        for node in nodes.clone() {
            self.successors(node).iter().for_each(|&successor| waiters[successor].push(node));
        }
        let mut needs = self.needs.clone();
        let mut queue: Vec<_> = nodes.filter(|&node| needs[node] == 0).collect();
        while let Some(node) = queue.pop() {
            for &waiter in &waiters[node] {
                queue.extend((needs[waiter] == 1).then_some(waiter));
                needs[waiter] = needs[waiter].saturating_sub(1);
            }
        }
        needs.into_iter().map(|needs| needs == 0).collect()
    }

    /// Whether each node can be reached from `starts`, through nodes that are `allowed`.
    pub fn reachable(&self, starts: impl Iterator<Item = Node>, allowed: impl Fn(Node) -> bool) -> Vec<bool> {
        let (mut seen, mut queue) = (vec![false; self.needs.len()], Vec::from_iter(starts));
        while let Some(node) = queue.pop() {
            if allowed(node) && !std::mem::replace(&mut seen[node], true) {
                queue.extend_from_slice(self.successors(node));
            }
        }
        seen
    }
}
