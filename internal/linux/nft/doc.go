// Package nft builds, reads, compares and writes nftables tables, over netlink.
//
// A [Table] is plain data. Its [Design] yields the sets and chains, and its elements fill the
// sets. Whatever changes often is an element, so that most changes touch no rule.
//
// A [Difference] comes from one of two places, and [Conn.Write] applies any number of them in
// one transaction:
//
//	wanted tables, the kernel    --Compare-->  differences  --Write-->  the kernel
//	tables before, tables after  --Between-->  differences  --Write-->  the kernel
//
// Compare goes by what each rule does. It finds a rule that was edited, and accepts one that
// nft has saved and loaded again in another spelling.
//
// Between reads nothing and builds nothing, so its caller must know that the kernel holds
// the tables as they were before. The tables may hold just a sample of the elements.
// [Owners] then tells whether the rest have a share in an element that changes.
//
// A table may have sets of many thousand elements that few calls change. Those are its Bulk, which
// the other calls neither read nor count.
package nft
