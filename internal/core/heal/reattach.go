package heal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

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

// Reattach attaches every allocation that a restart of dockerd has cut off to its new namespace,
// and returns what it found wrong. waiting says that Docker may yet bring some back, or that some
// need another try. It goes on past errors.
func Reattach(ctx context.Context, h *reconcile.Host, recorded []*model.Attachment) (mended []model.Drift, waiting bool, err error) {
	start := time.Now()
	mended, waiting, err = reattachAll(ctx, h, recorded)
	h.History.Repaired(mended, start, err)
	return mended, waiting, err
}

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
	for _, suspect := range all {
		// Another process may have seen to it while this one waited for the lock.
		rec := currentRecord(h.Store, suspect.Key())
		if rec == nil {
			continue
		}
		fate, replacement := judge.FateOf(ctx, rec)
		switch fate {
		case liveness.Awaited:
			waiting = true
		case liveness.Final:
			err = errors.Join(err, h.Store.Delete(ledger.Reattaching, rec.Key()))
		case liveness.Replaced:
			drift = append(drift, namespaceDrift(rec))
			if addErr := attachAgain(ctx, h, rec, replacement); addErr != nil {
				waiting = true
				err = errors.Join(err, fmt.Errorf("attach %s again: %w", rec, addErr))
			}
		}
	}
	return drift, waiting, errors.Join(err, judge.Err())
}

// attachAgain repeats the runtime's own ADD, through every plugin of the conflist, so that the
// plugins before and after ours do their part as well.
func attachAgain(ctx context.Context, h *reconcile.Host, rec *model.Attachment, replacement *liveness.Replacement) error {
	ctx, cancel := context.WithTimeout(ctx, config.DefaultOptions.Timeout)
	defer cancel()
	steps, version, err := docker.CachedSteps(rec)
	if err != nil {
		return err
	}
	for i := range steps {
		steps[i].Args = withJob(steps[i].Args, rec.Job)
	}
	if err := checkNameIsFree(h.Store, rec, replacement.Path); err != nil {
		return err
	}
	if err := leaveOldNamespace(ctx, h, rec, replacement); err != nil {
		return err
	}

	runner := h.Plugins.Runner(&model.Attachment{ContainerID: rec.ContainerID, Path: rec.Path, CNIVersion: version}, replacement.Path)
	runner.AsRuntime = true
	runner.Env = append(slices.Clone(runner.Env), config.Reattach{Addrs: rec.Addrs(), Order: rec.Order}.Env())
	res, err := runner.Add(ctx, steps, nil)
	if err != nil {
		return err
	}
	// Nomad goes on advertising the old address, so any other is of no use.
	now, _ := h.Store.Get(ledger.Ready, rec.Key())
	if now != nil && now.Advertised() != rec.Advertised() {
		lost := fmt.Errorf("it cannot have its address %s back; run `nomad alloc stop %s`", rec.Advertised(), rec.ContainerID)
		err = errors.Join(lost, runner.Del(ctx, steps, res))
	}
	return errors.Join(err, h.Store.Delete(ledger.Reattaching, rec.Key()))
}

// leaveOldNamespace clears the way for the new ADD. It sets a copy of the record aside, because
// that ADD replaces the record, and leaves none if it fails or is killed.
func leaveOldNamespace(ctx context.Context, h *reconcile.Host, rec *model.Attachment, replacement *liveness.Replacement) error {
	if liveness.Of(rec) == liveness.Gone {
		return h.Store.PutReattaching(rec) // the ADD itself removes an attachment whose links are gone
	}
	proof, err := replacement.ProveOldUnused(ctx)
	if err != nil {
		return err
	}
	if err := h.Store.PutReattaching(rec); err != nil {
		return err
	}
	return detach.Evict(ctx, h, proof)
}

// withJob makes CNI_ARGS name a record's job, which the record may have learnt after its ADD.
func withJob(args string, job model.Job) string {
	if !job.Identified() || config.Args(args).Job() == job {
		return args
	}
	return string(config.Args(args).Naming(job))
}

// checkNameIsFree fails if the new namespace has an interface of rec's name that is not ours,
// which the DEL after a refused ADD would remove.
func checkNameIsFree(store ledger.Store, rec *model.Attachment, path string) error {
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
