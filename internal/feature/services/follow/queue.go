package follow

import (
	"sync"

	"nomad-bridge-cni/internal/feature/services/catalog"
)

// queue hands out each of the services that are to be read, once. It is safe for concurrent use.
type queue struct {
	mu sync.Mutex
	// stack may have a name twice. waiting has those that have not been handed out.
	stack   []catalog.Name
	waiting map[catalog.Name]bool
}

func newQueue(names []catalog.Name) *queue {
	q := &queue{stack: names, waiting: make(map[catalog.Name]bool, len(names))}
	for _, name := range names {
		q.waiting[name] = true
	}
	return q
}

// hasten makes a service the next, if it is still waiting.
func (q *queue) hasten(name catalog.Name) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting[name] {
		q.stack = append(q.stack, name)
	}
}

// next returns false when none is left.
func (q *queue) next() (name catalog.Name, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.waiting) > 0 {
		last := len(q.stack) - 1
		name, q.stack = q.stack[last], q.stack[:last]
		if q.waiting[name] {
			delete(q.waiting, name)
			return name, true
		}
	}
	q.stack = nil
	q.waiting = nil
	return name, false
}
