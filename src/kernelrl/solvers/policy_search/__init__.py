"""Policy search on a learnt model: value iteration, evolution strategies, policy iteration."""
