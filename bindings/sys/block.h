/* SPDX-License-Identifier: GPL-2.0 */

#include <linux/backing-dev.h>
#include <linux/bio.h>
#include <linux/blk-mq.h>
#include <linux/blkdev.h>
#include <linux/hdreg.h>
#include <linux/ioprio.h>
#include <linux/namei.h>
#include <linux/part_stat.h>

#include "../series/series.h"

/* bindgen cannot evaluate macros that hold a cast. */
static const blk_status_t RUST_BLK_STS_OK = BLK_STS_OK;
static const blk_status_t RUST_BLK_STS_AGAIN = BLK_STS_AGAIN;
static const blk_status_t RUST_BLK_STS_NOTSUPP = BLK_STS_NOTSUPP;
static const blk_status_t RUST_BLK_STS_RESOURCE = BLK_STS_RESOURCE;
static const blk_status_t RUST_BLK_STS_IOERR = BLK_STS_IOERR;
static const blk_status_t RUST_BLK_STS_DEV_RESOURCE = BLK_STS_DEV_RESOURCE;
static const blk_opf_t RUST_REQ_OP_MASK = REQ_OP_MASK;
static const blk_opf_t RUST_REQ_SYNC = REQ_SYNC;
static const blk_opf_t RUST_REQ_IDLE = REQ_IDLE;
static const blk_opf_t RUST_REQ_NOWAIT = REQ_NOWAIT;
static const blk_opf_t RUST_REQ_FUA = REQ_FUA;
static const blk_opf_t RUST_REQ_PREFLUSH = REQ_PREFLUSH;
static const blk_opf_t RUST_REQ_NOUNMAP = REQ_NOUNMAP;
static const blk_opf_t RUST_REQ_RAHEAD = REQ_RAHEAD;
static const blk_opf_t RUST_REQ_FAILFAST_MASK = REQ_FAILFAST_MASK;
static const req_flags_t RUST_RQF_DONTPREP = RQF_DONTPREP;
static const req_flags_t RUST_RQF_IO_STAT = RQF_IO_STAT;
static const blk_mode_t RUST_BLK_OPEN_READ = BLK_OPEN_READ;
static const blk_mode_t RUST_BLK_OPEN_WRITE = BLK_OPEN_WRITE;
static const blk_features_t RUST_BLK_FEAT_WRITE_CACHE = BLK_FEAT_WRITE_CACHE;
static const blk_features_t RUST_BLK_FEAT_FUA = BLK_FEAT_FUA;
static const blk_features_t RUST_BLK_FEAT_IO_STAT = BLK_FEAT_IO_STAT;
static const unsigned int RUST_LOOKUP_FOLLOW = LOOKUP_FOLLOW;
static const u16 RUST_IOPRIO_CLASS_SHIFT = IOPRIO_CLASS_SHIFT;
static const u16 RUST_IOPRIO_CLASS_IDLE = IOPRIO_CLASS_IDLE;
