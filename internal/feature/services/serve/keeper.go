package serve

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/linux/pace"
)

// Keeper takes what Nomad says of the services, and keeps it in force. Its methods are safe for concurrent
// use, and wait for no transaction.
type Keeper struct {
	agent duty.Agent
	// view has what the last transaction has put into force.
	view     catalog.View
	problems problems
	loading  sync.Once
	// wake asks the writer for a pass.
	wake chan struct{}

	mu sync.Mutex
	// catalog has what should be in force.
	catalog *catalog.Catalog
	// complete means that it has had Nomad's whole list.
	complete bool
	// damaged means that some of the stored services could not be read.
	damaged bool
	// ports is nil unless a writer runs.
	ports *ports
	// arrivals are the addresses of the instances that have come since the writer's last pass.
	arrivals []netip.AddrPort
}

func newKeeper() *Keeper { return &Keeper{wake: make(chan struct{}, 1)} }

// load reads the stored services, the first time that it is called.
func (k *Keeper) load() {
	k.loading.Do(func() {
		files := services.FilesIn(k.agent.Store)
		stored, err := files.All()
		complete := files.Head().Complete && err == nil
		k.view.Put(stored...)
		k.view.SetComplete(complete)

		k.mu.Lock()
		defer k.mu.Unlock()
		k.catalog = catalog.New(stored)
		k.complete = complete
		k.damaged = err != nil
	})
}

// View returns the services that are in force.
func (k *Keeper) View() *catalog.View {
	k.load()
	return &k.view
}

// Put gives a service's instances, all of them. With none, Nomad no longer has the service. The keeper owns the slice from then on.
func (k *Keeper) Put(name catalog.Name, instances []catalog.Instance) {
	k.load()
	k.mu.Lock()
	defer k.mu.Unlock()
	old, _ := k.catalog.Get(name)
	for at, i := range instances {
		known, isKnown := slices.BinarySearchFunc(old.Instances, i, catalog.Instance.Compare)
		switch {
		case isKnown:
			instances[at].Via = old.Instances[known].Via
		case k.ports != nil:
			instances[at] = k.ports.resolve(i)
			k.arrivals = append(k.arrivals, i.At)
		}
	}
	k.catalog.Put(name, instances, time.Now())
	pace.Wake(k.wake)
}

// Listed says that Nomad's whole list has been read and Put. Any other service has lost its instances, unless keep selects it.
func (k *Keeper) Listed(keep func(catalog.Name) bool) {
	k.load()
	k.mu.Lock()
	defer k.mu.Unlock()
	for s := range k.catalog.All() {
		if !keep(s.Name) {
			k.catalog.Put(s.Name, nil, time.Now())
		}
	}
	k.complete = true
	pace.Wake(k.wake)
}

// SetProblems replaces what keeps the agent from following Nomad.
func (k *Keeper) SetProblems(problems []services.Problem) { k.Report("Nomad's services", problems) }

// Report replaces the problems of one part of the feature, for doctor, the log and /healthz.
func (k *Keeper) Report(part string, problems []services.Problem) {
	k.problems.report(k.agent, part, problems)
}

// sawChange takes other nodes' ports from a transaction.
func (k *Keeper) sawChange(c reconcile.Change) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.ports == nil {
		return
	}
	k.ports.follow(c)
	if k.ports.changed {
		pace.Wake(k.wake)
	}
}
