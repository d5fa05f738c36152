package clusteripam

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/lock"
)

// journalFormat is the version of the files.
const journalFormat = 1

// journalWriter syncs: a lease outlives a power cut, so the note of it must too.
var journalWriter = files.Locked{Suffix: ".new", Sync: true}

// Journal is the directory in which a node keeps its claims on one network's pool:
//
//	live/<attachment>.json   one for each attachment that has, or is getting, addresses
//	withdrawn/<claim>.json   given up here, but not yet in the cluster
//	locks/<attachment>       keeps calls for one attachment apart
//	settled, settled.old     one line for each of the last few thousand claims that were given up in the cluster too
//	marker                   what the node last wrote to its own variable, by which it notices a restore
//	outage                   the boot ID and uptime when the servers last failed to answer
//
// A claim is withdrawn by a rename, which needs neither the servers nor disk space.
// The modification times of withdrawn claims give their order, and not their age.
type Journal string

type claimFile struct {
	Version int `json:"version"`
	*pool.Claim
}

// Create makes the directories.
func (j Journal) Create() error {
	for _, sub := range []string{"live", "withdrawn", "locks"} {
		if err := os.MkdirAll(filepath.Join(string(j), sub), 0o700); err != nil {
			return cnierr.IO.Errorf("ipam.dataDir: %w; name a directory that can be written", err)
		}
	}
	return nil
}

// exists reports whether the node has ever had a call for the network.
func (j Journal) exists() bool {
	_, err := os.Stat(string(j))
	return err == nil
}

// fileKey returns a name for the attachment that is safe in a path, whatever its IDs hold.
func fileKey(a pool.Attachment) string {
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(a.ContainerID+"\x00"+a.IfName)))
}

func (j Journal) livePath(a pool.Attachment) string {
	return filepath.Join(string(j), "live", fileKey(a)+".json")
}

func (j Journal) withdrawnPath(claim string) string {
	return filepath.Join(string(j), "withdrawn", filepath.Base(claim)+".json")
}

// Lock waits until no other call is at work on the attachment.
func (j Journal) Lock(ctx context.Context, a pool.Attachment) (*lock.Lock, error) {
	return lock.Acquire(ctx, j.lockPath(a))
}

// TryLock is Lock without the wait.
func (j Journal) TryLock(a pool.Attachment) (*lock.Lock, error) { return lock.Try(j.lockPath(a)) }

func (j Journal) lockPath(a pool.Attachment) string {
	return filepath.Join(string(j), "locks", fileKey(a))
}

func readClaim(path string) (*pool.Claim, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, cnierr.IO.Wrap(err)
	}
	f := claimFile{Claim: &pool.Claim{}}
	err = json.Unmarshal(data, &f)
	switch {
	case f.Version > journalFormat:
		return nil, cnierr.Decode.Errorf("%s has format version %d, and this release knows %d; upgrade the plugin",
			path, f.Version, journalFormat)
	case err != nil || f.Version != journalFormat || !f.Held():
		return nil, cnierr.Decode.Errorf("%s is damaged; remove it, and look for its lease with `nomad-cluster-ipam list`", path)
	}
	return f.Claim, nil
}

// Live returns an attachment's claim, or nil.
func (j Journal) Live(a pool.Attachment) (*pool.Claim, error) { return readClaim(j.livePath(a)) }

// Save writes a live claim. It needs the attachment's lock.
func (j Journal) Save(claim *pool.Claim) error {
	data, err := json.Marshal(claimFile{journalFormat, claim})
	if err != nil {
		return err
	}
	return cnierr.IO.Wrap(journalWriter.Write(j.livePath(claim.Holder.Attachment), data))
}

// Withdraw gives up an attachment's claim. It needs the attachment's lock.
func (j Journal) Withdraw(a pool.Attachment) error {
	journalWriter.RemoveTemp(j.livePath(a))
	claim, err := j.Live(a)
	if claim == nil && err == nil {
		return nil
	}
	// A file that cannot be read must not fail a DEL. Withdrawn keeps reporting it.
	name := "unreadable-" + rand.Text()
	if claim != nil {
		name = claim.Holder.Claim
	}
	// The file is made newer than all withdrawn ones, since the clock may have been set back. That
	// may fail, because the order only says which claim is settled first.
	if earlier, _ := j.files("withdrawn"); len(earlier) > 0 {
		_ = os.Chtimes(j.livePath(a), time.Time{}, earlier[0].ModTime().Add(time.Second))
	}
	return cnierr.IO.Wrap(os.Rename(j.livePath(a), j.withdrawnPath(name)))
}

// Forget removes a withdrawn claim that is settled.
func (j Journal) Forget(claim *pool.Claim) error {
	_ = j.noteSettled(claim) // That matters only after a restore, and a full disk must not hold up a release.
	if err := os.Remove(j.withdrawnPath(claim.Holder.Claim)); !errors.Is(err, fs.ErrNotExist) {
		return cnierr.IO.Wrap(err)
	}
	return nil
}

// AllLive returns the live claims that can be read, and an error for the rest.
func (j Journal) AllLive() ([]*pool.Claim, error) { return j.list("live") }

// Withdrawn is AllLive for withdrawn claims. The last to be withdrawn comes first.
func (j Journal) Withdrawn() ([]*pool.Claim, error) { return j.list("withdrawn") }

func (j Journal) list(sub string) (claims []*pool.Claim, err error) {
	files, err := j.files(sub)
	for _, file := range files {
		claim, readErr := readClaim(filepath.Join(string(j), sub, file.Name()))
		err = errors.Join(err, readErr)
		if claim != nil {
			claims = append(claims, claim)
		}
	}
	return claims, err
}

// files returns the claims' files in a subdirectory, last modified first.
func (j Journal) files(sub string) (files []fs.FileInfo, err error) {
	entries, err := os.ReadDir(filepath.Join(string(j), sub))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		info, infoErr := entry.Info()
		switch {
		case errors.Is(infoErr, fs.ErrNotExist): // another call has removed the file since
		case infoErr != nil:
			err = errors.Join(err, infoErr)
		case strings.HasSuffix(entry.Name(), ".json"):
			files = append(files, info)
		}
	}
	slices.SortStableFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	return files, err
}
