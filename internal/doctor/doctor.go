// Package doctor finds out why an address does not answer, and how to mend it.
// It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/doctor/trace"
	"nomad-bridge-cni/internal/facts"
	"nomad-bridge-cni/internal/gc"
	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/plan"
	"nomad-bridge-cni/internal/policy"
	"nomad-bridge-cni/internal/reconcile"
	"nomad-bridge-cni/internal/repair"
)

// Severity says whether something is broken now.
type Severity string

// The severities.
const (
	// Error means that traffic or an ADD fails.
	Error Severity = "error"
	// Warning means that something may fail later, or fails by someone's choice.
	Warning Severity = "warning"
)

// Code is the kind of a finding. The values are a public promise.
type Code string

// The kinds of finding. docs/operations.md explains each.
const (
	ConflistInvalid    Code = "conflist-invalid"
	ConflistUnloadable Code = "conflist-unloadable"
	ConflistIgnored    Code = "conflist-ignored"
	ConflistDuplicate  Code = "conflist-duplicate"
	PortCapability     Code = "port-capability"
	DelegateMissing    Code = "delegate-missing"
	DelegateOld        Code = "delegate-old"
	NotBuiltin         Code = "not-builtin"
	ModuleMissing      Code = "module-missing"
	SysctlWrong        Code = "sysctl-wrong"
	LinkWrong          Code = "link-wrong"
	ForwardDropped     Code = "forward-dropped"
	IPTablesSplit      Code = "iptables-split"
	RulesMissing       Code = "rules-missing"
	RulesDuplicated    Code = "rules-duplicated"
	RulesStale         Code = "rules-stale"
	RulesShadowed      Code = "rules-shadowed"
	Leftovers          Code = "leftovers"
	LeaseLost          Code = "lease-lost"
	RecordDamaged      Code = "record-damaged"
	ContainerBroken    Code = "container-broken"
	AllocationCutOff   Code = "allocation-cut-off"
	AllocationIdle     Code = "allocation-idle"
	PoolFull           Code = "pool-full"
	SubnetOverlap      Code = "subnet-overlap"
	MTUTooHigh         Code = "mtu-too-high"
	NoHostAccess       Code = "no-host-access"
	LinkSpeed          Code = "link-speed"
	DropIn             Code = "drop-in"
	StoredWarning      Code = "stored-warning"
	PortUnmapped       Code = "port-unmapped"
	PortContested      Code = "port-contested"
	PortBlocked        Code = "port-blocked"
	MarkConflict       Code = "mark-conflict"
	RouteWrong         Code = "route-wrong"
	RulesetUnreadable  Code = "ruleset-unreadable"
	MTUMismatch        Code = "mtu-mismatch"
	PathSilent         Code = "path-silent"
	NoListener         Code = "no-listener"
	CheckFailed        Code = "check-failed"
)

// Finding is one thing that is wrong.
type Finding struct {
	Severity Severity `json:"severity"`
	Code     Code     `json:"code"`
	// Network is empty if the whole host is concerned.
	Network string `json:"network,omitempty"`
	File    string `json:"file,omitempty"`
	Line    int    `json:"line,omitempty"`
	Column  int    `json:"column,omitempty"`
	Cause   string `json:"cause"`
	// Details lists the instances, if there can be many.
	Details []string `json:"details,omitempty"`
	// Fix is a shell command where one will do, and otherwise says what to edit.
	Fix string `json:"fix"`
}

// Input is what to examine, besides the host.
type Input struct {
	Files      []*conflist.File
	PluginDirs []string
	// NomadConfig is the Nomad agent's configuration file or directory.
	NomadConfig string
	// Port, if not 0, is the host port to follow.
	Port uint16
	// Probe asks for real packets to be sent.
	Probe bool
}

// Report is the outcome of an examination.
type Report struct {
	// Findings has the errors first.
	Findings []Finding `json:"findings"`
	// Paths says where Input.Port leads.
	Paths []Path `json:"paths,omitempty"`
	// Probes says what answered, under Input.Probe.
	Probes    []Probed `json:"probes,omitzero"`
	Conflists int      `json:"conflists"`
	Running   int      `json:"running"`
	// DropIn is the drop-in's directory, if it is in effect.
	DropIn string `json:"dropIn,omitempty"`
}

// exam is one examination. Its checks run in order, and later ones rely on what
// earlier ones note.
type exam struct {
	Input
	Report
	host *reconcile.Host
	seen *repair.Inspection
	// networks are those of the conflists in force, stock ones included.
	networks []network
	// builtIn is set if stock containers run on Nomad's own bridge.
	builtIn    *model.Network
	policies   []*policy.Domain
	leftovers  []gc.Leftover
	containers []runningContainer
	// arrivals is arrival's memory.
	arrivals map[netip.Addr]string
	// described, routes and wirings are the memories of descriptions, linkTo and wiringOf.
	described []model.Network
	wirings   map[address]wiring
	routes    map[netip.Prefix]*model.Link
	firewalls map[model.Family]trace.Firewall
	// scan is made at most once, and only if a question needs it.
	scan func() *liveness.Scan
}

// network is a conflist with the host's facts filled in. A stock one is described
// as if it had been migrated.
type network struct {
	*plan.Plan
	file  *conflist.File
	cfg   *config.Network
	stock bool
}

// Examine fails only if the records cannot be read or ctx ends. A check that cannot
// be made is a finding.
func Examine(ctx context.Context, h *reconcile.Host, in Input) (*Report, error) {
	x := &exam{Input: in, host: h, wirings: map[address]wiring{}, Report: Report{Findings: []Finding{}, Conflists: len(in.Files)}}
	x.scan = sync.OnceValue(func() *liveness.Scan { return liveness.ScanNamespaces(ctx, liveness.Everything) })
	leased := x.findMasqueraded()
	var err error
	if x.seen, err = repair.Inspect(ctx, h); err != nil {
		return nil, err
	}
	x.failed("compare the host with the records", x.seen.Err)
	x.leftovers, err = gc.Host(ctx, h, Leased(in.Files), true)
	x.failed("look for leftovers", err)
	x.findContainers(ctx, leased)
	if cfg := x.findBuiltIn(); cfg != nil {
		x.builtIn = new(facts.Plan(ctx, h.Store, cfg, config.Call{}).Network)
	}

	x.checkConflists(ctx)
	x.checkDelegates(ctx)
	x.checkModules()
	x.checkDrift()
	x.checkPolicies()
	x.checkAdminChains()
	x.checkLeftovers()
	x.checkRecords()
	x.checkAllocations(ctx)
	x.checkForwarding()
	defer x.readFirewalls(ctx)()
	x.checkFirewalls()
	x.checkSockets()
	x.checkPools()
	x.checkSubnets()
	x.checkMTUs()
	x.checkVeths()
	x.checkLinkSpeed()
	x.checkDropIn()
	if x.Port != 0 {
		x.followPort()
	}
	if x.Probe {
		x.runProbes(ctx)
	}
	// Checks that were cut short would blame what they did not get to see.
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	slices.SortStableFunc(x.Findings, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return &x.Report, nil
}

// report adds a finding, or its details to one that says the same.
func (x *exam) report(f Finding) {
	at := slices.IndexFunc(x.Findings, func(o Finding) bool {
		return o.Code == f.Code && o.Network == f.Network && o.File == f.File && o.Cause == f.Cause
	})
	if at < 0 {
		x.Findings = append(x.Findings, f)
		return
	}
	known := &x.Findings[at]
	known.Severity = min(known.Severity, f.Severity)
	for _, detail := range f.Details {
		if !slices.Contains(known.Details, detail) {
			known.Details = append(known.Details, detail)
		}
	}
}

// reportIn adds a finding about a place in a conflist.
func (x *exam) reportIn(file *conflist.File, at conflist.Position, f Finding) {
	f.Network, f.File, f.Line, f.Column = file.Name, file.Path, at.Line, at.Column
	x.report(f)
}

func (x *exam) failed(what string, err error) {
	if err != nil {
		x.report(Finding{Severity: Error, Code: CheckFailed, Cause: fmt.Sprintf("cannot %s: %s", what, cnierr.Message(err)),
			Fix: "remove that cause, and run " + x.commandOnFiles("doctor") + " again"})
	}
}

// command names the program by its path where a shell would not find it: only the
// packages put it on PATH.
func command(args string) string {
	program := config.PluginName
	if _, err := exec.LookPath(program); err != nil {
		self, _ := os.Executable()
		program = conflist.Quote(cmp.Or(self, program))
	}
	return program + " " + args
}

// commandOnFiles is command for one that must read the conflists that we have read.
func (x *exam) commandOnFiles(name string) string {
	words, usual := []string{name}, true
	for _, file := range x.Files {
		dir, _ := filepath.Abs(filepath.Dir(file.Path)) // the file was read from there
		if usual = usual && slices.Contains(conflist.DefaultDirs(), dir); !slices.Contains(words, "--config-dir "+conflist.Quote(dir)) {
			words = append(words, "--config-dir "+conflist.Quote(dir))
		}
	}
	if usual {
		return command(name)
	}
	return command(strings.Join(words, " "))
}

func severityIf(broken bool) Severity {
	if broken {
		return Error
	}
	return Warning
}

// descriptions returns every network that is configured or in force, the
// conflists' first.
func (x *exam) descriptions() []model.Network {
	if x.described != nil {
		return x.described
	}
	var all []model.Network
	for _, n := range x.networks {
		all = append(all, n.Network)
	}
	for _, n := range x.seen.InForce() {
		if !slices.ContainsFunc(all, func(o model.Network) bool { return o.Name == n.Name && o.Revision() == n.Revision() }) {
			all = append(all, n)
		}
	}
	if x.builtIn != nil {
		all = append(all, *x.builtIn)
	}
	x.described = all
	return all
}
