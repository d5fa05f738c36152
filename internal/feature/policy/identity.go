package policy

import (
	"path/filepath"

	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/caller"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// doubtIdentity says why the job that an ADD's CNI_ARGS name may be the job's own invention, or returns
// nil. It may run a program, so it is not for use under the host lock.
func doubtIdentity(store ledger.Store, args config.Args) error {
	if key := args.RepeatedIdentity(); key != "" {
		return cnierr.Environment.Errorf("CNI_ARGS: %s is given twice, so the policy cannot tell whose container this is; "+
			"remove it, and any semicolon, from the job's cni args and names", key)
	}
	if !args.Job().Identified() {
		return nil
	}
	// Earlier releases send no identity of their own, but from 1.8.2 they pass on whatever a job asks for.
	namesJobs := caller.Release{1, 9, 4}
	release, err := caller.Nomad(filepath.Join(store.Dir, "caller.json"))
	switch {
	case err != nil:
		return cnierr.Retry.Errorf("cannot tell whether the caller is Nomad %s or later, which a policy needs: %w", namesJobs, err)
	case release != nil && release.Before(namesJobs):
		return cnierr.Environment.Errorf("CNI_ARGS: under Nomad %s, NOMAD_NAMESPACE comes from the job itself, so the policy "+
			"cannot believe it; use Nomad %s or later", release, namesJobs)
	}
	return nil
}

// checkNamed refuses a container of whose identity the policy needs more than the runtime has sent.
func checkNamed(d StoredRealm, job model.Job) error {
	if job.Identified() && job.ID != "" && job.Group != "" {
		return nil // The usual ADD need not parse the policy.
	}
	p, err := tables.Parse(d.File, d.Text)
	if err != nil {
		return err
	}
	if !job.Identified() && !p.AllowUnidentified {
		return cnierr.Config.Errorf("CNI_ARGS has no NOMAD_NAMESPACE, so the policy %s cannot tell what the container may do; "+
			`use Nomad 1.9.4 or later, or set "unidentified": "allow" in that file`, d.File)
	}
	if rule := p.Undecided(job); rule != nil {
		return cnierr.Environment.Errorf("CNI_ARGS lacks NOMAD_JOB_ID or NOMAD_GROUP_NAME, so it is not known whether %s of the policy %s "+
			"limits the container; remove any semicolon from the job's ID and the group's name", rule.Cite(d.Text), d.File)
	}
	return nil
}
