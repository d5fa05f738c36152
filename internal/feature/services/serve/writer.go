package serve

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

const (
	// settleTime lets the changes of one allocation arrive together.
	settleTime = 5 * time.Millisecond
	// reviewPeriod is how often the writer looks for what sends it no word: a lost file, an edited network,
	// a new address of the host's, or a name that has expired.
	reviewPeriod = 5 * time.Second
	// writerName is the writer's, in the agent's health.
	writerName = "service addresses"
)

// writer puts a Keeper's catalog into force, with one transaction for all that has changed since the last.
type writer struct {
	*Keeper
	files services.Files
	index ledger.Index
	// configured are the ranges of the conflists, and ranges those that the catalog has.
	configured, ranges []netip.Prefix
	// records is the index's version when its ports were last taken.
	records uint64
	// stockKnown is false while the ports of stock plugins have to be read again.
	stockKnown bool
	reviewed   time.Time
	// quiet means that nothing has been written since then.
	quiet bool

	// members has the names in each shard.
	members [services.Shards]map[catalog.Name]bool
	// unwritten are the services whose change is not in force yet.
	unwritten map[catalog.Name]bool
	// head and sizes are those of the files as the writer left them. While rewrite is set, they are not to be trusted.
	head     services.Head
	sizes    [services.Shards]int64
	rewrite  bool
	failures int
}

// run is the task that keeps the services in force.
func (k *Keeper) run(ctx context.Context, config services.Config) error {
	k.load()
	w := k.newWriter(config)
	defer k.withPorts(func(*ports) { k.ports = nil })
	pace.Runner{Wake: k.wake, Settle: settleTime, Period: reviewPeriod}.Run(ctx, func(bool) pace.Next {
		began := time.Now()
		err := w.pass(ctx)
		if ctx.Err() != nil {
			return pace.Next{}
		}
		k.Report(writerName, problemsOf(err))
		if err != nil {
			retry := time.Now().Add(pace.Backoff{First: 100 * time.Millisecond, Longest: reviewPeriod}.Pause(w.failures))
			w.failures++
			return pace.Next{NotBefore: retry, Due: retry}
		}
		w.failures = 0
		// In a burst of changes, the containers' calls get the host lock half of the time.
		return pace.Next{NotBefore: time.Now().Add(min(time.Since(began), 200*time.Millisecond))}
	})
	return nil
}

func problemsOf(err error) []services.Problem {
	if err == nil {
		return nil
	}
	return []services.Problem{{
		Code:  services.NotInForce,
		Cause: "cannot bring the services' addresses up to date: " + cnierr.Message(err),
		Fix:   "remove that cause; the agent tries again by itself",
	}}
}

func (k *Keeper) newWriter(config services.Config) *writer {
	w := &writer{Keeper: k, files: services.FilesIn(k.agent.Store), configured: config.Ranges, unwritten: map[catalog.Name]bool{}}
	w.index.Store = k.agent.Store
	w.head = w.files.Head()
	for shard := range services.Shards {
		w.members[shard] = map[catalog.Name]bool{}
		w.sizes[shard] = w.files.Size(services.Shard(shard))
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	k.ports = &ports{peers: map[netip.Addr]peerPorts{}}
	w.rewrite = k.damaged
	for s := range k.catalog.All() {
		w.members[services.ShardOf(s.Name)][s.Name] = true
	}
	// An earlier writer may have ended before it had written what it had taken.
	for _, s := range slices.Concat(k.view.All(), slices.Collect(k.catalog.All())) {
		wanted, _ := k.catalog.Get(s.Name)
		inForce, _ := k.view.Get(s.Name)
		if !wanted.Equal(inForce) {
			w.unwritten[s.Name] = true
		}
	}
	return w
}

// withPorts runs f under the keeper's lock.
func (k *Keeper) withPorts(f func(*ports)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	f(k.ports)
}

func (w *writer) pass(ctx context.Context) error {
	if err := w.observe(ctx); err != nil {
		return err
	}
	if time.Since(w.reviewed) >= reviewPeriod {
		w.review()
	}
	edit, changed, forgotten := w.takeChanges()
	if edit == nil {
		return nil
	}
	_, err := w.update(ctx, *edit)
	if err != nil {
		w.rewrite = true // Some of the files may have been written.
		return err
	}

	w.view.Put(changed...)
	w.view.Delete(forgotten...)
	w.view.SetComplete(edit.Head.Complete)
	w.unwritten = map[catalog.Name]bool{}
	w.head = edit.Head
	w.rewrite = false
	w.quiet = false
	for shard := range edit.Shards {
		w.sizes[shard] = w.files.Size(shard)
	}
	return nil
}

func (k *Keeper) update(ctx context.Context, edits ...reconcile.Edit) (out *reconcile.Outcome, err error) {
	k.agent.Work(ctx, writerName, func(ctx context.Context, h *reconcile.Host) {
		if err = h.Store.Create(); err != nil {
			return
		}
		// After another program has changed the ruleset, the next transaction compares everything. With an edit, it
		// would read all services for that. So an empty one runs first, which reads none and restores the fast path.
		verified, _ := h.Verified()
		if len(edits) > 0 && verified != h.RulesetVersion(ctx) {
			_, _ = h.Update(ctx) // The next one fails on the same fault.
		}
		out, err = h.Update(ctx, edits...)
	})
	return out, err
}

// observe brings the ranges and the mapped ports up to date.
func (w *writer) observe(ctx context.Context) error {
	// The arrivals are taken before the records are read, so that the records include the container of each.
	var arrivals []netip.AddrPort
	w.withPorts(func(*ports) { arrivals, w.arrivals = w.arrivals, nil })

	networks, networksErr := w.agent.Store.Networks()
	addrs, addrsErr := hostnet.Addrs()
	if err := errors.Join(networksErr, addrsErr); err != nil {
		w.stockKnown = false
		return err
	}
	records, version := w.index.Records()
	ranges := rangesToUse(w.configured, networks)
	w.withPorts(func(p *ports) {
		if !slices.Equal(ranges, w.ranges) {
			w.catalog.SetRanges(ranges)
		}
		if version != w.records {
			p.setRecords(records)
		}
		p.setHostAddrs(addrs)
		w.stockKnown = w.stockKnown && !slices.ContainsFunc(arrivals, p.mayBeStock)
	})
	w.ranges = ranges
	w.records = version
	if w.stockKnown {
		return nil
	}

	// Only a full comparison reads the stock plugins' rules. The first one also tells sawChange of all other nodes.
	out, err := w.update(ctx)
	if out == nil {
		return err
	}
	w.withPorts(func(p *ports) { p.setStock(out.Firewall.Stock) })
	w.stockKnown = true
	return nil
}

// rangesToUse returns one range for each family. An edit of the ranges counts once a stored network has it, since
// only those lead to the balancer.
func rangesToUse(configured []netip.Prefix, stored []model.Network) (ranges []netip.Prefix) {
	inForce := services.RangesInForce(desired.Snapshot{Networks: stored})
	if len(inForce) == 0 {
		return configured
	}
	for _, wanted := range configured {
		ofFamily := slices.IndexFunc(inForce, func(r netip.Prefix) bool { return r.Addr().Is4() == wanted.Addr().Is4() })
		switch {
		case slices.Contains(inForce, wanted):
			ranges = append(ranges, wanted)
		case ofFamily >= 0:
			ranges = append(ranges, inForce[ofFamily])
		}
	}
	return ranges
}

// review does what is due only now and then.
func (w *writer) review() {
	w.reviewed = time.Now()
	w.rewrite = w.rewrite || w.files.Head() != w.head
	for shard, size := range w.sizes {
		w.rewrite = w.rewrite || w.files.Size(services.Shard(shard)) != size
	}
	if !w.quiet {
		w.agent.NoteActivity()
	}
	w.quiet = true

	w.mu.Lock()
	defer w.mu.Unlock()
	w.catalog.Expire(time.Now())
}

// takeChanges returns the edit that makes the files match the catalog, or nil if they do.
func (w *writer) takeChanges() (edit *services.PutShards, changed []catalog.Service, forgotten []catalog.Name) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ports.changed {
		w.catalog.Revise(w.ports.resolve)
		w.ports.changed = false
	}
	for _, name := range w.catalog.TakeChanged() {
		w.unwritten[name] = true
	}
	if len(w.unwritten) == 0 && !w.rewrite && w.complete == w.head.Complete {
		return nil, nil, nil
	}

	stale := map[services.Shard]bool{}
	for name := range w.unwritten {
		shard := services.ShardOf(name)
		stale[shard] = true
		if s, exists := w.catalog.Get(name); exists {
			w.members[shard][name] = true
			changed = append(changed, s)
		} else {
			delete(w.members[shard], name)
			forgotten = append(forgotten, name)
		}
	}
	head := services.Head{Revision: cmp.Or(rand.Uint32(), 1), Complete: w.complete} //nolint:gosec // it must be new, not secret
	edit = &services.PutShards{Head: head, Shards: map[services.Shard][]catalog.Service{}, Whole: w.rewrite}
	for number := range services.Shards {
		if shard := services.Shard(number); w.rewrite || stale[shard] {
			edit.Shards[shard] = w.servicesIn(shard)
		}
	}
	return edit, changed, forgotten
}

// servicesIn needs the keeper's lock.
func (w *writer) servicesIn(shard services.Shard) (all []catalog.Service) {
	for _, name := range slices.SortedFunc(maps.Keys(w.members[shard]), catalog.Name.Compare) {
		s, _ := w.catalog.Get(name)
		all = append(all, s)
	}
	return all
}

// forget deletes all services, once no network has the key. Nobody follows them any more, and an address that
// led to a former instance could reach another job.
func (k *Keeper) forget(ctx context.Context) {
	if !services.FilesIn(k.agent.Store).Exist() {
		return
	}
	k.load()
	_, err := k.update(ctx, services.DeleteServices{})
	k.Report(writerName, problemsOf(err))

	k.mu.Lock()
	defer k.mu.Unlock()
	for _, s := range k.view.All() {
		k.view.Delete(s.Name)
	}
	k.view.SetComplete(false)
	k.catalog = catalog.New(nil)
	k.complete = false
}
