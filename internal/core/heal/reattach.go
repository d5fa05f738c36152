package heal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/lock"
)

// reattachAll attaches every allocation that is cut off to its new namespace, and returns what it
// found wrong. waiting says that some may need it later. It goes on past errors.
func reattachAll(ctx context.Context, h *reconcile.Host, recorded []*model.Attachment) (drift []model.Drift, waiting bool, err error) {
	all, err := suspects(h.Store, recorded)
	if len(all) == 0 {
		return nil, false, err
	}
	held, lockErr := lock.Acquire(ctx, h.Store.ReattachLock())
	if lockErr != nil {
		return nil, true, lockErr
	}
	defer held.Release()
	judge := newJudge(h)
	for _, rec := range all {
		// Another process may have seen to it while this one waited for the lock.
		if rec = currentRecord(h.Store, rec.Key()); rec == nil {
			continue
		}
		switch fate, replacement := judge.FateOf(ctx, rec); fate {
		case liveness.Awaited:
			waiting = true
		case liveness.Final:
			err = errors.Join(err, h.Store.Delete(ledger.Reattaching, rec.Key()))
		case liveness.Replaced:
			drift = append(drift, driftOf(rec))
			if addErr := attachAgain(ctx, h, rec, replacement); addErr != nil {
				waiting, err = true, errors.Join(err, fmt.Errorf("attach %s again: %w", rec, addErr))
			}
		}
	}
	return drift, waiting, errors.Join(err, judge.Err())
}

// attachAgain first sets a copy of the record aside. The ADD replaces the record, and
// if it fails or is killed leaves none.
func attachAgain(ctx context.Context, h *reconcile.Host, rec *model.Attachment, replacement *liveness.Replacement) error {
	path := replacement.Path
	ctx, cancel := context.WithTimeout(ctx, config.DefaultOptions.Timeout)
	defer cancel()
	steps, version, err := docker.CachedSteps(rec)
	if err != nil {
		return err
	}
	for i := range steps {
		steps[i].Args = withJob(steps[i].Args, rec.Job)
	}
	if err := checkVacant(h.Store, rec, path); err != nil {
		return err
	}
	// Sockets that are closing keep a namespace, and its address, for minutes.
	lingers := liveness.Of(rec) != liveness.Gone
	var proof liveness.Proof
	if lingers {
		if proof, err = replacement.ProveOldUnused(ctx); err != nil {
			return err
		}
	}
	if err := h.Store.PutReattaching(rec); err != nil {
		return err
	}
	if lingers {
		if err := detach.Evict(ctx, h, proof); err != nil {
			return err
		}
	}

	runner := h.Plugins.Runner(&model.Attachment{ContainerID: rec.ContainerID, Path: rec.Path, CNIVersion: version}, path)
	runner.AsRuntime, runner.Env = true, append(slices.Clone(runner.Env), config.Reattach{Addrs: rec.Addrs(), Order: rec.Order}.Env())
	res, err := runner.Add(ctx, steps, nil)
	if err != nil {
		return err
	}
	// Nomad goes on advertising the first address, so another is no cure.
	if now, _ := h.Store.Get(ledger.Ready, rec.Key()); now != nil && now.Advertised() != rec.Advertised() {
		err = errors.Join(fmt.Errorf("it cannot have its address %s back; run `nomad alloc stop %s`", rec.Advertised(), rec.ContainerID),
			runner.Del(ctx, steps, res))
	}
	return errors.Join(err, h.Store.Delete(ledger.Reattaching, rec.Key()))
}

// withJob adds the identity that a record has learnt since an ADD that had none.
func withJob(args string, job model.Job) string {
	if !job.Identified() || config.Args(args).Job().Identified() {
		return args
	}
	return strings.TrimSuffix(fmt.Sprintf("IgnoreUnknown=true;NOMAD_NAMESPACE=%s;NOMAD_JOB_ID=%s;NOMAD_GROUP_NAME=%s;NOMAD_ALLOC_ID=%s;%s",
		job.Namespace, job.ID, job.Group, job.Alloc, args), ";")
}

// checkVacant fails if the new namespace has an interface of rec's name that is not ours,
// which the DEL after a refused ADD would remove.
func checkVacant(store ledger.Store, rec *model.Attachment, path string) error {
	netns, err := sandbox.Open(path)
	if err != nil {
		return fmt.Errorf("%s %w", path, err)
	}
	defer netns.Close()
	if now, _ := store.Latest(rec.Key()); now != nil && now.Sandbox.Is(netns.Sandbox) {
		return nil
	}
	view, err := netns.Inspect()
	if err == nil && slices.ContainsFunc(view.Links, func(l model.Link) bool { return l.Name == rec.IfName }) {
		err = fmt.Errorf("its new namespace has an interface %s that this plugin did not make", rec.IfName)
	}
	return err
}
