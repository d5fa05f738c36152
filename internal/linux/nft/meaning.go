package nft

import (
	"cmp"
	"strings"

	"github.com/google/nftables"
)

// meaning is the normal form of a rule: what it tests and does, however that is spelled.
//
// The kernel adds defaults to a rule that it is given. nft, when it loads a ruleset that it has
// saved, also picks other registers, moves the test of the IP version, loads only the whole
// bytes of a prefix, joins the tests of adjacent fields, and splits a range in two. None of
// that shows here, and neither do a counter's values. Rules with equal meanings do the same.
type meaning []step

// step is a test or an action. The tests between two actions are sorted.
type step struct {
	verb, subject string
	offset        int
	mask, operand string
}

func compareSteps(a, b step) int {
	return cmp.Or(
		strings.Compare(a.verb, b.verb),
		strings.Compare(a.subject, b.subject),
		cmp.Compare(a.offset, b.offset),
		strings.Compare(a.mask, b.mask),
		strings.Compare(a.operand, b.operand),
	)
}

func meaningOfKernelRule(sets map[string]*Set, rule KernelRule) meaning {
	in := interpreter{sets: sets}
	for _, e := range rule.Exprs.All() {
		in.take(e)
	}
	return in.finish()
}

// meaningOfExprs encodes the expressions, so that one interpreter serves both sides of a
// comparison. The library's decoder could not: it fails on a conntrack key with a direction.
func meaningOfExprs(family nftables.TableFamily, sets map[string]*Set, exprs Exprs) (meaning, error) {
	in := interpreter{sets: sets}
	for _, e := range exprs {
		encoded, err := encodeExpr(family, e)
		if err != nil {
			return nil, err
		}
		in.take(encoded)
	}
	return in.finish(), nil
}
