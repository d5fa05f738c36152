package follow

import (
	"maps"
	"math"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// registration is one of Nomad's, with its key. Nobody changes it.
type registration struct {
	nomad.Registration
	key key
}

func nameOf(r nomad.Registration) catalog.Name {
	return catalog.Name{Namespace: r.Namespace, Service: r.ServiceName}
}

// instances joins what the loops learn, and passes each change on to the keeper. It is safe for concurrent use.
type instances struct {
	keeper Keeper
	// These wake the loops: for a node that is new, for a change of this node's registrations, and for news
	// that concerns the exchange of reports.
	findClientNow, pollNow, exchangeNow chan struct{}

	mu       sync.Mutex
	services map[catalog.Name][]*registration
	onNode   map[string]map[key]*registration
	// untold has the services whose latest change the keeper has yet to hear of.
	untold map[catalog.Name]bool
	// reports has the verdicts that each node has published. silent has those whose agents have stopped since.
	reports map[string]verdicts
	silent  map[string]bool
	// self is the ID of this node's client, or "". own is nil until its checks have been polled.
	self string
	own  verdicts
	// listed means that the whole registry has been read. The keeper hears nothing before reportsRead, since
	// every instance would seem to be on a node with no agent.
	listed, reportsRead bool
}

func newInstances(keeper Keeper) *instances {
	return &instances{
		keeper:        keeper,
		findClientNow: make(chan struct{}, 1),
		pollNow:       make(chan struct{}, 1),
		exchangeNow:   make(chan struct{}, 1),
		services:      map[catalog.Name][]*registration{},
		onNode:        map[string]map[key]*registration{},
		untold:        map[catalog.Name]bool{},
		reports:       map[string]verdicts{},
		silent:        map[string]bool{},
	}
}

// names returns those of all services.
func (in *instances) names() []catalog.Name {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Collect(maps.Keys(in.services))
}

// registered returns a service's registrations, in a new slice.
func (in *instances) registered(name catalog.Name) (all []nomad.Registration) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, r := range in.services[name] {
		all = append(all, r.Registration)
	}
	return all
}

// register replaces a service's registrations.
func (in *instances) register(name catalog.Name, all []nomad.Registration) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.replace(name, all)
	in.put(name)
}

// registerListed is register for a service that is read only because it is listed. The keeper hears of all those
// together, since it would otherwise write its files again and again.
func (in *instances) registerListed(name catalog.Name, all []nomad.Registration) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.replace(name, all)
	in.untold[name] = true
}

func (in *instances) replace(name catalog.Name, all []nomad.Registration) {
	next := make([]*registration, len(all))
	for i, r := range all {
		catalog.Share(&r.Namespace, &r.ServiceName, &r.NodeID, &r.JobID, &r.AllocID, &r.Address)
		next[i] = &registration{Registration: r, key: keyOf(r.ID)}
	}
	old := in.services[name]
	for _, r := range old {
		delete(in.onNode[r.NodeID], r.key)
	}
	for _, r := range next {
		if in.onNode[r.NodeID] == nil {
			in.onNode[r.NodeID] = map[key]*registration{}
			if in.reports[r.NodeID] == nil {
				pace.Wake(in.findClientNow)
			}
		}
		in.onNode[r.NodeID][r.key] = r
	}
	for _, r := range slices.Concat(old, next) {
		if len(in.onNode[r.NodeID]) == 0 {
			delete(in.onNode, r.NodeID)
		}
		if r.NodeID == in.self {
			pace.Wake(in.pollNow)
		}
	}
	in.services[name] = next
	if len(next) == 0 {
		delete(in.services, name)
	}
}

// setListed says that the whole registry has been read.
func (in *instances) setListed() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.listed = true
	in.tellAll()
	pace.Wake(in.pollNow)
}

func (in *instances) isListed() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.listed
}

// setReportsRead says that the nodes' reports have been read, or that there is no use in waiting for them.
func (in *instances) setReportsRead() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.reportsRead {
		return
	}
	in.reportsRead = true
	if in.listed {
		in.tellAll()
	}
	pace.Wake(in.pollNow)
}

func (in *instances) tellAll() {
	if !in.reportsRead {
		return
	}
	for name := range in.untold {
		in.put(name)
	}
	in.untold = map[catalog.Name]bool{}
	exists := make(map[catalog.Name]bool, len(in.services))
	for name := range in.services {
		exists[name] = true
	}
	in.keeper.Listed(func(name catalog.Name) bool { return exists[name] })
}

// setReport takes the verdicts that a node has published, or nil if it has none. Nobody may change them afterwards.
func (in *instances) setReport(node string, report verdicts) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.revise(node, func() {
		delete(in.silent, node)
		in.reports[node] = report
		if report == nil {
			delete(in.reports, node)
		}
	})
}

// setSilent says that a node's agent has stopped. That holds until its next report.
func (in *instances) setSilent(node string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.revise(node, func() { in.silent[node] = true })
}

// setSelf says which of Nomad's clients runs on this node, and reports whether that is news.
func (in *instances) setSelf(node string) (changed bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if node == in.self {
		return false
	}
	in.revise(in.self, func() { in.own = nil })
	in.self = node
	pace.Wake(in.pollNow)
	return true
}

// setOwn takes this node's verdicts, which hold here before they are published. Nobody may change them afterwards.
func (in *instances) setOwn(self string, own verdicts) {
	in.mu.Lock()
	defer in.mu.Unlock()
	unchanged := in.own != nil && maps.Equal(own, in.own)
	if self != in.self || unchanged {
		return
	}
	in.revise(self, func() { in.own = own })
	pace.Wake(in.exchangeNow)
}

// ownReport returns what this node has to publish, which is nil as long as that is not known.
func (in *instances) ownReport() (self string, own verdicts) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.self, in.own
}

// ownInstances is what the poller works on.
type ownInstances struct {
	// self is empty if it is too early to judge any.
	self string
	all  []*registration
	// latest has the verdicts that hold so far. partial means that some may be on registrations that have not been read yet.
	latest  verdicts
	partial bool
}

// ownInstances returns those of this node.
func (in *instances) ownInstances() ownInstances {
	in.mu.Lock()
	defer in.mu.Unlock()
	latest := in.reportOf(in.self)
	// A node's first report must be whole, since it holds back whatever it lacks.
	if !in.reportsRead || (latest == nil && !in.listed) {
		return ownInstances{}
	}
	return ownInstances{self: in.self, all: slices.Collect(maps.Values(in.onNode[in.self])), latest: latest, partial: !in.listed}
}

// awaited returns the other nodes that have an instance which is held back until their agents say otherwise.
func (in *instances) awaited() (nodes []string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for node, all := range in.onNode {
		for _, r := range all {
			if node != in.self && !in.verdictOn(r).State.TakesTraffic() {
				nodes = append(nodes, node)
				break
			}
		}
	}
	return nodes
}

// isIdle reports whether a node is known to have no instance.
func (in *instances) isIdle(node string) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.listed && len(in.onNode[node]) == 0
}

// revise makes a change that concerns one node, and tells the keeper of the services that it affects.
func (in *instances) revise(node string, change func()) {
	before := verdicts{}
	for k, r := range in.onNode[node] {
		before[k] = in.verdictOn(r)
	}
	change()
	affected := map[catalog.Name]bool{}
	for k, r := range in.onNode[node] {
		if in.verdictOn(r) != before[k] {
			affected[nameOf(r.Registration)] = true
		}
	}
	for name := range affected {
		in.put(name)
	}
}

func (in *instances) reportOf(node string) verdicts {
	if node == in.self && in.own != nil {
		return in.own
	}
	return in.reports[node]
}

func (in *instances) verdictOn(r *registration) verdict {
	report := in.reportOf(r.NodeID)
	if report == nil {
		return verdict{State: catalog.Unwatched}
	}
	v, mentioned := report[r.key]
	if !mentioned {
		v = notReady("its node has not reported on it yet")
	}
	if !v.State.TakesTraffic() && in.silent[r.NodeID] {
		return verdict{State: catalog.Unwatched, Reason: "its node's agent has stopped reporting"}
	}
	return v
}

// put tells the keeper of a service. An instance that is registered by a host name has no valid address there.
func (in *instances) put(name catalog.Name) {
	if !in.reportsRead {
		in.untold[name] = true
		return
	}
	delete(in.untold, name)
	all := make([]catalog.Instance, 0, len(in.services[name]))
	for _, r := range in.services[name] {
		v := in.verdictOn(r)
		all = append(all, catalog.Instance{
			At:              addressOf(r.Registration),
			Job:             model.Job{Namespace: r.Namespace, ID: r.JobID, Alloc: r.AllocID},
			Node:            r.NodeID,
			State:           v.State,
			Reason:          v.Reason,
			NoShutdownDelay: v.NoShutdownDelay,
		})
	}
	in.keeper.Put(name, all)
}

func addressOf(r nomad.Registration) netip.AddrPort {
	addr, err := netip.ParseAddr(r.Address)
	if err != nil || r.Port < 0 || r.Port > math.MaxUint16 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr.Unmap().WithZone(""), uint16(r.Port))
}
