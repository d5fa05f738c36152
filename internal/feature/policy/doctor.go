package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// The kinds of finding about policies. The values are a public promise.
const (
	policyInvalid      survey.Code = "policy-invalid"
	policyPending      survey.Code = "policy-pending"
	policyUnidentified survey.Code = "policy-unidentified"
	policyOrphaned     survey.Code = "policy-orphaned"
	policyUnmatched    survey.Code = "policy-unmatched"
	policyBypassed     survey.Code = "policy-bypassed"
	policyMisnamed     survey.Code = "policy-misnamed"
	policyUnchecked    survey.Code = "policy-unchecked"
)

// examination is the policies' part in one run of doctor.
type examination struct {
	*survey.Survey
	feature Feature
	// inForce is empty if readErr is set.
	inForce []*spec.Evaluator
	readErr error
}

// Checks compares the policies in force with their files. Traffic that a policy drops on purpose
// is not a finding, so it also tells the other checks which traffic that is.
func (f Feature) Checks(x *survey.Survey) survey.Checks {
	e := examination{Survey: x, feature: f}
	e.inForce, e.readErr = evaluatorsOf(realmsIn(x.Seen.Snapshot))
	return survey.Checks{
		At:           map[survey.Stage]func(context.Context){survey.AfterDrift: e.check},
		Transactions: e.transactions,
		Admits:       e.admits,
		DropsPing:    e.dropsPing,
	}
}

func (e examination) check(ctx context.Context) {
	e.Failed("read the policies in force", e.readErr)
	e.checkFiles()
	e.checkPending()
	e.checkSelectors()
	e.checkIdentities()
	e.checkAllocations(ctx)
	e.checkOrphans()
}

// checkFiles reads every policy file that is in force, or that the configuration names.
func (e examination) checkFiles() {
	var files []string
	for _, settings := range e.Configuration(e.Files).Settings {
		if settings.Err == nil {
			files = append(files, FileOf(settings.Keys))
		}
	}
	for _, n := range e.Networks {
		files = append(files, FileOf(n.Config))
	}
	for _, d := range e.inForce {
		files = append(files, d.File)
	}
	slices.Sort(files)
	for _, file := range slices.Compact(files) {
		if file == "" {
			continue
		}
		if _, err := readPolicy(file); err != nil {
			e.reportInvalid(file, err)
		}
	}
}

func (e examination) reportInvalid(file string, err error) {
	f := survey.Finding{
		Severity: survey.Error,
		Code:     policyInvalid,
		File:     file,
		Cause:    cnierr.Message(err),
		Details:  []string{"there is no earlier policy, so every ADD is refused"},
		Fix:      "edit the file until `" + survey.Command("policy check "+conflist.Quote(file)) + "` passes it",
	}
	if fault, located := errors.AsType[*spec.Error](err); located {
		f.Line = fault.Line
		f.Column = fault.Column
		f.Cause = fault.Message
	}
	if slices.ContainsFunc(e.inForce, func(d *spec.Evaluator) bool { return d.File == file }) {
		f.Details = []string{"the last good policy stays in force until the next reboot, after which every ADD is refused"}
	}
	e.Report(f)
}

// checkPending finds networks that name another file than the one in force, and files that have been edited.
func (e examination) checkPending() {
	choices, err := choicesOnDisk(e.Host, e.Configuration(e.Files))
	e.Failed("read the policies in force", err)
	var details []string
	for _, choice := range choices {
		inForce := PartOf(e.Seen.Snapshot).fileOf(choice.Network)
		if inForce != choice.File {
			named := cmp.Or(choice.File, "no file")
			under := cmp.Or(inForce, "none")
			details = append(details, fmt.Sprintf("network %s names %s, and is under %s", choice.Network, named, under))
		}
	}
	for _, d := range e.Seen.Drift {
		if d.Kind == fileDrift {
			details = append(details, d.What)
		}
	}
	if len(details) > 0 {
		e.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     policyPending,
			Cause:    "the policy on disk is not the one in force",
			Details:  details,
			Fix:      e.CommandOnFiles("policy apply"),
		})
	}
}

// checkSelectors passes on what `policy check` would warn of in the policies in force.
func (e examination) checkSelectors() {
	for _, d := range e.inForce {
		for _, w := range inspect.WarningsOf(d) {
			e.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     policyUnmatched,
				File:     d.File,
				Cause:    "parts of the policy have no effect",
				Details:  []string{fmt.Sprintf("line %d: %s", w.Line, w.Message)},
				Fix:      "follow the details, and correct any name that is misspelt; a selector of a job that has yet to start needs no change",
			})
		}
	}
}

// checkOrphans reports the tables of policies that the ledger has lost.
func (e examination) checkOrphans() {
	if orphaned := PartOf(e.Seen.Snapshot).Orphans.Tables; len(orphaned) > 0 {
		e.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     policyOrphaned,
			Cause:    "the record of a policy is lost; its tables stay as they are while they hold a container, and admit no new one",
			Details:  orphaned,
			Fix:      e.CommandOnFiles("init") + ", and restart Nomad",
		})
	}
}

// admits says how a policy limits the clients of a container's port, or returns "".
func (e examination) admits(p survey.Port) string {
	port := spec.PortOf(spec.Protocol(p.Protocol.Number()), p.To.Port())
	for _, d := range e.inForce {
		limit := d.At(p.To.Addr()).Admits(port, d.Text)
		if limit == "" {
			continue
		}
		if d.Audit {
			return d.File + ", once it is enforced: " + limit
		}
		return d.File + ": " + limit
	}
	return ""
}

// dropsPing says why a policy drops a container's pings, or returns "".
func (e examination) dropsPing(from, to netip.Addr) string {
	for _, d := range e.inForce {
		verdict := d.Judge(from, to, spec.PortOf(spec.ICMP, 0))
		if !verdict.Allowed() && !d.Audit {
			return "the policy's " + verdict.Denial(d.Text)
		}
	}
	return ""
}
