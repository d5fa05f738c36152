package clusteripam

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
)

// settledLimit is the size at which the list of settled claims replaces the one before it. Each
// holds at least 2,000.
const settledLimit = 1 << 20

// settledClaim is what is kept of a claim in case a restore brings its leases back, or loses its name.
type settledClaim struct {
	Claim  string       `json:"claim"`
	Name   pool.Name    `json:"name,omitzero"`
	Blocks []netip.Addr `json:"blocks"`
	Addrs  []netip.Addr `json:"addresses,omitempty"`
}

func (j Journal) settledPaths() (older, newer string) {
	return filepath.Join(string(j), "settled.old"), filepath.Join(string(j), "settled")
}

// noteSettled adds a line to the list of settled claims.
func (j Journal) noteSettled(claim *pool.Claim) error {
	if len(claim.Blocks) == 0 {
		return nil
	}
	line, err := json.Marshal(settledClaim{Claim: claim.Holder.Claim, Name: claim.Name, Blocks: claim.Blocks, Addrs: claim.Addrs})
	if err != nil {
		return err
	}
	older, newer := j.settledPaths()
	info, err := os.Stat(newer)
	if err == nil && info.Size() >= settledLimit {
		_ = os.Rename(newer, older) // If that fails, the list grows until the next time.
	}
	// The line break comes first, so that a line that was cut short does not spoil the next.
	return files.WriteRaw(newer, os.O_CREATE|os.O_APPEND, slices.Concat([]byte("\n"), line))
}

// Settled returns the claims that were settled lately, the last first. Of a holder they have only the Claim.
func (j Journal) Settled() (claims []*pool.Claim, err error) {
	older, newer := j.settledPaths()
	for _, path := range []string{older, newer} {
		data, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, cnierr.IO.Wrap(err)
		}
		for line := range bytes.Lines(data) {
			var s settledClaim
			if json.Unmarshal(line, &s) != nil {
				continue
			}
			lease := pool.Lease{Name: s.Name, Holder: pool.Holder{Claim: s.Claim}}
			claims = append(claims, &pool.Claim{Lease: lease, Blocks: s.Blocks, Addrs: s.Addrs})
		}
	}
	slices.Reverse(claims)
	return claims, nil
}
