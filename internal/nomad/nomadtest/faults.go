package nomadtest

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"nomad-bridge-cni/internal/nomad"
)

// Faults is a seeded network between processes and a store. It loses requests and
// answers, serves stale reads, applies writes late and kills processes.
type Faults struct {
	Store *Memory
	Rand  *rand.Rand
	// Seen counts each kind of fault.
	Seen map[string]int
	// Late has the writes that are still on their way.
	Late []func()
}

// Chance is true so many times in a hundred.
func (f *Faults) Chance(percent int) bool { return f.Rand.IntN(100) < percent }

// Deliver lets one of the late writes arrive.
func (f *Faults) Deliver() {
	i := f.Rand.IntN(len(f.Late))
	f.Late[i]()
	f.Late = slices.Delete(f.Late, i, i+1)
}

// Process is one process's view of the store.
type Process struct {
	*Faults
	// Yield lets the other processes run.
	Yield func(struct{}) bool
	// Killed makes every request fail.
	Killed bool
}

// ErrTimeout is the error of a request that may or may not have arrived.
var ErrTimeout = errors.New("timed out")

// Travel lets other processes run while a request or an answer is on its way.
func (p *Process) Travel() error {
	if !p.Killed {
		p.Yield(struct{}{})
		p.Killed = p.Killed || p.Chance(1)
		if p.Killed {
			p.Seen["killed"]++
		}
	}
	if p.Killed || p.Chance(1) {
		return ErrTimeout
	}
	return nil
}

// Read implements nomad.Store.
func (p *Process) Read(_ context.Context, path string) (nomad.Variable, error) {
	v := p.Store.Latest(path)
	if p.Chance(8) {
		all := append([]nomad.Variable{{}}, p.Store.Versions[path]...)
		p.Seen["stale read"]++
		v = all[max(0, len(all)-1-p.Rand.IntN(4))]
	}
	return v, p.Travel()
}

// Write implements nomad.Store.
func (p *Process) Write(ctx context.Context, path string, v nomad.Variable) (uint64, error) {
	// A caller that gets no answer gives up, or sends the write again and finds the index changed.
	return p.send(func() (uint64, error) { return p.Store.Write(ctx, path, v) }, nomad.ErrConflict)
}

// Put writes whatever the variable's index is.
func (p *Process) Put(ctx context.Context, path string, items map[string]string) (uint64, error) {
	return p.send(func() (uint64, error) { return p.Store.Put(ctx, path, items) }, ErrTimeout)
}

func (p *Process) send(write func() (uint64, error), repeated error) (uint64, error) {
	if err := p.Travel(); err != nil {
		return 0, err
	}
	if p.Chance(8) {
		p.Late = append(p.Late, func() {
			if _, err := write(); err != nil {
				p.Seen["late write void"]++
				return
			}
			p.Seen["late write applied"]++
		})
		return 0, ErrTimeout
	}
	index, err := write()
	if err == nil && p.Chance(12) {
		p.Seen["answer lost"]++
		index = 0
		err = []error{ErrTimeout, repeated}[p.Rand.IntN(2)]
	}
	if lost := p.Travel(); lost != nil {
		return 0, lost
	}
	return index, err
}

// List implements nomad.Store.
func (p *Process) List(ctx context.Context, prefix string) (map[string]uint64, error) {
	indexes, _, err := p.Await(ctx, prefix, 0)
	return indexes, err
}

// Await is a blocking list that returns at once.
func (p *Process) Await(ctx context.Context, prefix string, after uint64) (map[string]uint64, uint64, error) {
	indexes, index, _ := p.Store.Await(ctx, prefix, after)
	return indexes, index, p.Travel()
}

// AwaitVariable is a blocking read that returns at once.
func (p *Process) AwaitVariable(ctx context.Context, path string, _ uint64) (nomad.Variable, uint64, error) {
	v, err := p.Read(ctx, path)
	return v, p.Store.Index, err
}
