package catalog

import (
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
)

// The limits of one node.
const (
	// MostServices is how many may have an address of one family.
	MostServices = 16_000
	// MostInstances is for all services together, and MostOfOneService for each.
	MostInstances    = 100_000
	MostOfOneService = 1024
)

const (
	// KeptFor is how long a service keeps its name and addresses after its last instance has gone.
	KeptFor = 24 * time.Hour
	// KeptAtLeast takes its place while another service finds no free address.
	KeptAtLeast = 10 * time.Minute
)

// Catalog gives services their addresses, holds them to the limits, and notes which have changed. It is
// not safe for concurrent use.
type Catalog struct {
	services map[Name]Service
	pools    []*pool
	// instances counts those of all services.
	instances int
	changed   map[Name]bool
}

// New returns a catalog of stored services. It gives out no address before SetRanges.
func New(stored []Service) *Catalog {
	c := &Catalog{services: make(map[Name]Service, len(stored)), changed: map[Name]bool{}}
	for _, s := range stored {
		c.services[s.Name] = s
		c.instances += len(s.Instances)
	}
	return c
}

// SetRanges takes at most one range of each family, and moves the services whose addresses are not in them.
func (c *Catalog) SetRanges(ranges []netip.Prefix) {
	c.pools = nil
	for _, r := range ranges {
		c.pools = append(c.pools, newPool(r))
	}
	names := c.names()
	for _, name := range names {
		s := c.services[name]
		s.Addrs = c.hold(s.Addrs)
		c.replace(s)
	}
	for _, name := range names {
		c.replace(c.withAddrs(c.services[name]))
	}
}

func (c *Catalog) names() []Name { return slices.SortedFunc(maps.Keys(c.services), Name.Compare) }

// hold takes those of the addresses that are free in a pool, and returns them.
func (c *Catalog) hold(addrs []netip.Addr) (held []netip.Addr) {
	for _, p := range c.pools {
		at := slices.IndexFunc(addrs, p.isFree)
		if at >= 0 {
			p.taken[addrs[at]] = true
			held = append(held, addrs[at])
		}
	}
	return held
}

// Get returns a service, if the catalog has it.
func (c *Catalog) Get(name Name) (Service, bool) {
	s, ok := c.services[name]
	return s, ok
}

// All yields the services, in no order. They may be Put meanwhile.
func (c *Catalog) All() iter.Seq[Service] { return maps.Values(c.services) }

// Put replaces a service's instances, and owns the slice from then on.
func (c *Catalog) Put(name Name, instances []Instance, now time.Time) {
	old, known := c.services[name]
	if !known && len(instances) == 0 {
		return
	}
	s := Service{Name: name, Addrs: old.Addrs}
	room := min(MostOfOneService, MostInstances-c.instances+len(old.Instances))
	s.Instances = bestOf(instances, max(room, 0))
	s.Omitted = len(instances) - len(s.Instances)
	if len(instances) == 0 {
		s.GoneSince = old.GoneSince
		if s.GoneSince.IsZero() {
			s.GoneSince = now.UTC().Truncate(time.Second)
		}
	}
	c.replace(c.withAddrs(s))
}

// Revise passes each instance through a function that changes neither its address nor its allocation.
func (c *Catalog) Revise(revise func(Instance) Instance) {
	differs := func(i Instance) bool { return revise(i) != i }
	for _, s := range c.services {
		if !slices.ContainsFunc(s.Instances, differs) {
			continue
		}
		s.Instances = slices.Clone(s.Instances)
		for at, i := range s.Instances {
			s.Instances[at] = revise(i)
		}
		c.replace(s)
	}
}

// bestOf returns at most so many instances, sorted. It prefers those that are fit for traffic.
func bestOf(instances []Instance, most int) []Instance {
	slices.SortFunc(instances, Instance.Compare)
	if len(instances) <= most {
		return instances
	}
	fit := slices.DeleteFunc(slices.Clone(instances), func(i Instance) bool { return !i.fit() })
	unfit := slices.DeleteFunc(instances, Instance.fit)
	best := slices.Clone(append(fit, unfit...)[:most])
	slices.SortFunc(best, Instance.Compare)
	return best
}

// withAddrs gives a service the addresses that it lacks, as far as there are any.
func (c *Catalog) withAddrs(s Service) Service {
	for _, p := range c.pools {
		if !s.Lacks(p.family()) {
			continue
		}
		if addr, ok := p.take(s.Name); ok {
			s.Addrs = slices.SortedFunc(slices.Values(append(slices.Clip(s.Addrs), addr)), netip.Addr.Compare)
		}
	}
	return s
}

// Lacks reports whether the service has an instance of a family, and no address of it.
func (s Service) Lacks(family model.Family) bool {
	inFamily := func(i Instance) bool { return i.inFamily(family) }
	return !s.Addr(family).IsValid() && slices.ContainsFunc(s.Instances, inFamily)
}

func (c *Catalog) replace(s Service) {
	old, known := c.services[s.Name]
	if known && old.Equal(s) {
		return
	}
	c.instances += len(s.Instances) - len(old.Instances)
	c.services[s.Name] = s
	c.changed[s.Name] = true
}

// Expire forgets the services that have been gone for long enough, and gives their addresses to any that wait for one.
func (c *Catalog) Expire(now time.Time) {
	var gone, waiting []Service
	for _, s := range c.services {
		if !s.GoneSince.IsZero() {
			gone = append(gone, s)
		} else if slices.ContainsFunc(c.pools, func(p *pool) bool { return s.Lacks(p.family()) }) {
			waiting = append(waiting, s)
		}
	}
	slices.SortFunc(gone, func(a, b Service) int { return a.GoneSince.Compare(b.GoneSince) })
	for older, s := range gone {
		age := now.Sub(s.GoneSince)
		inTheWay := older < len(waiting) && age >= KeptAtLeast
		if age >= KeptFor || inTheWay || len(s.Addrs) == 0 {
			c.forget(s)
		}
	}
	slices.SortFunc(waiting, func(a, b Service) int { return a.Compare(b.Name) })
	for _, s := range waiting {
		c.replace(c.withAddrs(s))
	}
}

func (c *Catalog) forget(s Service) {
	for _, p := range c.pools {
		delete(p.taken, s.Addr(p.family()))
	}
	delete(c.services, s.Name)
	c.changed[s.Name] = true
}

// TakeChanged returns the services that have changed or been forgotten since the last call.
func (c *Catalog) TakeChanged() []Name {
	names := slices.Collect(maps.Keys(c.changed))
	c.changed = map[Name]bool{}
	return names
}
